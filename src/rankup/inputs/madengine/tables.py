"""What madengine fills in by itself, and the keys that cannot act here. Read from its version 2.1."""

from __future__ import annotations

GPU_KEYS = ("gpus_per_node", "gpu_count", "n_gpus", "num_gpus", "ngpus")  # the first one present wins
GPU_RESOURCES = {"AMD": "amd.com/gpu", "NVIDIA": "nvidia.com/gpu"}

SERVING = ("vllm", "sglang", "sglang-disagg")
# madengine's launcher, and the one that starts a Python script's ranks.
LAUNCHERS = {
    "torchrun": "torchrun",
    "deepspeed": "deepspeed",
    "megatron": "torchrun",
    "megatron-lm": "torchrun",
    "torchtitan": "torchrun",
    "primus": "none",
    "native": "none",
}

# Request and limit, by profile.
_SEVERAL = {"memory": ("64Gi", "128Gi"), "cpu": ("16", "32")}
SIZES = {
    "cpu-only": {"memory": ("128Gi", "256Gi"), "cpu": ("32", "64")},
    "single-gpu": {"memory": ("16Gi", "32Gi"), "cpu": ("8", "16")},
    "multi-gpu": _SEVERAL,
    "multi-node": _SEVERAL,
}

_SOCKETS = {"NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "eth0"}
_NVIDIA = _SOCKETS | {
    "NCCL_DEBUG": "INFO",
    "NCCL_P2P_DISABLE": "0",
    "NCCL_P2P_LEVEL": "NVL",
    "OMP_NUM_THREADS": "12",
}
_AMD_SEVERAL = _SOCKETS | {
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_HIGH_PRIORITY": "1",
    "GPU_MAX_HW_QUEUES": "2",
    "HSA_ENABLE_SDMA": "0",
    "MIOPEN_FIND_MODE": "1",
    "MIOPEN_USER_DB_PATH": "/tmp/.miopen",
    "HSA_FORCE_FINE_GRAIN_PCIE": "1",
    "RCCL_ENABLE_HIPGRAPH": "0",
}
_MULTI_NODE = {"NCCL_DEBUG_SUBSYS": "INIT,NET", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_TIMEOUT": "600"}

# No library reads these presets, but a script may. As `env` they would draw warnings about lines nobody wrote.
QUIET_PRESETS = ("NCCL_TIMEOUT", "RCCL_ENABLE_HIPGRAPH")


def preset_env(vendor: str, profile: str) -> dict[str, str]:
    """The variables of madengine's layers, from the base to the profile."""
    env = {"OMP_NUM_THREADS": "8"}
    if vendor == "NVIDIA":
        env |= _NVIDIA
    else:
        env |= {"HSA_NO_SCRATCH_RECLAIM": "1"} | (_AMD_SEVERAL if profile.startswith("multi") else {})
    return env | (_MULTI_NODE if profile == "multi-node" else {})


# madengine's rocprof tools that need none of its files, and what rocprofv3 records for each.
ROCPROF_TOOLS = {
    "rocprof": "--runtime-trace",
    "rocprofv3": "--runtime-trace",
    "rocprof_hip_only": "--hip-trace",
    "rocprof_sys": "--sys-trace",
    "rocprofv3_lightweight": "--hip-trace --kernel-trace --output-format json",
    "rocprofv3_perfetto": "--hip-trace --kernel-trace --memory-copy-trace --output-format pftrace",
    "rocprofv3_communication": "--hip-trace --hsa-trace --kernel-trace --memory-copy-trace --rccl-trace",
    "rocprofv3_api_overhead": "--hip-trace --hsa-trace --marker-trace --runtime-trace --stats",
    "rocprofv3_agent": "--runtime-trace --kernel-trace --stats --output-format csv",
}

_DOCKER = "it is for madengine's Docker runs, and has no effect on its pods either"
_NO_CLAIMS = "rankup makes no claims; name existing ones in results_pvc and data_pvc"
_NO_REPORT = "the system report is a script of madengine's own"
_WHY = "`rankup why` reads a failed run's logs"

IGNORED_AT_TOP = {
    "debug": "`rankup render` shows the manifests at any time",
    "live_output": "`rankup run` always shows the output of all nodes",
    "monitor": "`rankup run` waits for the job unless given --detach",
    "cleanup_on_failure": "a failed submission never leaves anything behind",
    "generate_sys_env_details": _NO_REPORT,
    "rocenv_mode": _NO_REPORT,
    "timeout": "madengine sets no deadline with it either; for one, add --set timeout=2h",
    "vllm": "it configures a serving launcher",
    **dict.fromkeys(("docker_env_vars", "docker_mounts", "docker_build_arg", "docker_gpus"), _DOCKER),
    **dict.fromkeys(("encapsulate_script", "MAD_ROCM_PATH"), _DOCKER),
    **dict.fromkeys(("log_error_pattern_scan", "log_error_patterns", "log_error_benign_patterns"), _WHY),
}
IGNORED_IN_K8S = {
    "output_dir": "`rankup render -o PATH` saves the manifests",
    "ttl_seconds_after_finished": "a run and its logs stay until `rankup rm`",
    "recreate_shared_data_pvc": "rankup never deletes a claim",
    **dict.fromkeys(("storage_class", "nfs_storage_class", "data_storage_class"), _NO_CLAIMS),
    **dict.fromkeys(("local_path_storage_class", "results_storage_size", "data_storage_size"), _NO_CLAIMS),
    **dict.fromkeys(("single_node_results_storage_class", "multi_node_results_storage_class"), _NO_CLAIMS),
}
IGNORED_IN_DISTRIBUTED = {
    "backend": "the script chooses its backend, as under madengine",
    "sglang_disagg": "it configures a serving launcher",
}
IGNORED_IN_MODEL = {
    "url": "clone it in the image or in the model's script",
    "cred": "credentials come from Secrets: see k8s.secrets.runtime_secret_name",
    "timeout": IGNORED_AT_TOP["timeout"],
    "additional_docker_run_options": _DOCKER,
    "skip_gpu_arch": "choose nodes with k8s.node_selector",
    "distributed": "put it in the config",
    "env_vars": "put it in the config",
}

# What madengine copies from the working folder to the results claim.
ARTEFACTS = "perf*.csv *_env.csv results* *.db gpu_info_*.csv *_trace_output.csv prof.csv library_trace.csv trace.*"
