"""rankup and its peers, each installed as a user would, in an environment of its own under build/."""

import functools
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = {"torchx": "torchx[kubernetes]", "kubeflow": "kubeflow"}
# Each would bring a PyTorch for CUDA, so it is installed without its dependencies. Those that it needs follow it.
LAUNCHERS = {
    "ft_launcher": "nvidia-resiliency-ext==0.4.1 defusedxml nvidia-ml-py packaging psutil",
    "dlrover-run": (
        "dlrover==0.6.1 psutil nvidia-ml-py deprecated requests packaging kubernetes tornado grpcio protobuf"
    ),
}


@functools.cache
def environment(name: str) -> Path:
    """Peers are installed once; rankup is built again for every run."""
    folder = ROOT / "build" / "bench" / name
    if name == "rankup" or not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "--quiet"]
        subprocess.run([*pip, "install", PEERS.get(name, ROOT)], check=True, capture_output=True)
        (folder / "installed").touch()
    return folder


@functools.cache
def beside_torch(name: str) -> Path:
    """A launcher's environment, which sees the PyTorch of the one that runs the benchmark."""
    folder = ROOT / "build" / "bench" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "--quiet", "install"]
        package, *needs = LAUNCHERS[name].split()
        subprocess.run([*pip, "--no-deps", package], check=True, capture_output=True)
        subprocess.run([*pip, *needs], check=True, capture_output=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "installed").touch()
    return folder
