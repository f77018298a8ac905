"""Published bus bandwidths, and the pass marks drawn from them.

A figure stands for its own node count and for fewer nodes, down to two: a pair flatters all-reduce
and more nodes never help, so it is a safe floor there and nowhere else. One node is a case apart.
"""

from dataclasses import dataclass

GIB = 1 << 30
# A published figure is one good run, not a guarantee. A vendor's own pass mark is used as it is.
MARGIN = 0.8


@dataclass(frozen=True)
class Baseline:
    """`busbw` GB/s at `size` bytes, on the first of `machines`; the rest have the same links and NICs."""

    machines: tuple[str, ...]
    collective: str
    nodes: int
    size: int
    busbw: float
    source: str
    is_pass_mark: bool = False

    @property
    def floor(self) -> float:
        return self.busbw if self.is_pass_mark else round(self.busbw * MARGIN, 1)

    def describe(self) -> str:
        if self.is_pass_mark:
            return f"the pass mark of {self.source}"
        where = f"{self.nodes} x {self.machines[0]}"
        return f"{MARGIN:.0%} of the {self.busbw:g} published for {where} by {self.source}"


_P4D = ("p4d.24xlarge", "p4de.24xlarge")
_P5 = ("p5.48xlarge", "p5e.48xlarge")
_ND_A100 = ("Standard_ND96asr_v4", "Standard_ND96amsr_A100_v4")
_ND_H100, _ND_H200 = "Standard_ND96isr_H100_v5", "Standard_ND96isr_H200_v5"
_TOOLKIT = "GoogleCloudPlatform/cluster-toolkit"
_SCANNER = "GoogleCloudPlatform/cluster-health-scanner"
_AZURE = "Azure/azurehpc-health-checks"

BASELINES = (
    Baseline(_P4D, "all_reduce", 1, GIB, 231, "NVIDIA/nccl issue 527"),
    Baseline(_P4D, "all_reduce", 2, 4 * GIB, 43.8, "aws-samples/aws-efa-eks"),
    Baseline(_P4D, "all_reduce", 4, GIB, 30, "NVIDIA/nccl issue 527"),
    Baseline(_P5, "all_reduce", 1, 2 * GIB, 469, "aws-samples/aws-do-eks"),
    Baseline(_P5, "all_reduce", 2, 2 * GIB, 439, "aws-samples/aws-do-eks"),
    Baseline(("p5en.48xlarge",), "all_reduce", 4, 4 * GIB, 365, "stas00/ml-engineering"),
    Baseline(("p5en.48xlarge",), "all_reduce", 16, 16 * GIB, 370, "aws-samples/awsome-distributed-training"),
    Baseline(("p6-b200.48xlarge",), "all_reduce", 1, 8 * GIB, 839, "stas00/ml-engineering"),
    Baseline(("p6-b200.48xlarge",), "all_reduce", 4, 8 * GIB, 380, "stas00/ml-engineering"),
    Baseline(("a3-highgpu-8g",), "all_gather", 2, 8 * GIB, 50, "dstackai/dstack"),
    Baseline(("a3-megagpu-8g",), "all_reduce", 2, 8 * GIB, 339, "lessizzmore/create-a3mega-ztan-fork"),
    Baseline(("a3-megagpu-8g",), "all_gather", 2, 8 * GIB, 189, _TOOLKIT),
    Baseline(("a3-ultragpu-8g",), "all_gather", 2, 8 * GIB, 336, _TOOLKIT),
    Baseline(("a4-highgpu-8g",), "all_reduce", 2, 8 * GIB, 684, "dstackai/dstack"),
    Baseline(("a4-highgpu-8g",), "all_gather", 2, 8 * GIB, 250, _SCANNER, is_pass_mark=True),
    Baseline(("a4x-highgpu-4g",), "all_gather", 2, 8 * GIB, 160, _SCANNER, is_pass_mark=True),
    Baseline(_ND_A100, "all_reduce", 2, 8 * GIB, 180, "Azure/aks-rdma-infiniband", is_pass_mark=True),
    Baseline((_ND_H100, _ND_H200), "all_reduce", 2, 16 * GIB, 450, "Azure/ai-infrastructure-on-azure"),
    Baseline(_ND_A100, "all_reduce", 1, 8 * GIB, 228, _AZURE, is_pass_mark=True),
    Baseline((_ND_H100,), "all_reduce", 1, 16 * GIB, 460, _AZURE, is_pass_mark=True),
    Baseline((_ND_H200,), "all_reduce", 1, 16 * GIB, 431, _AZURE, is_pass_mark=True),
    Baseline(("BM.GPU.MI300X.8",), "all_reduce", 2, 16 * GIB, 358, "oracle-quickstart/oci-hpc-oke"),
)


def find(machine: str, collective: str, nodes: int) -> Baseline | None:
    """The closest figure that holds for this many whole machines on their own fabric."""
    fitting = [
        baseline
        for baseline in BASELINES
        if machine in baseline.machines
        and baseline.collective == collective
        and (baseline.nodes == 1 if nodes == 1 else baseline.nodes >= nodes)
    ]
    return min(fitting, key=lambda baseline: baseline.nodes, default=None)
