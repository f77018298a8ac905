import csv

import pytest

from rankup.base.catalog import machines, variables

NEAR = {
    "NCCL_IB_GTD_INDEX": "NCCL_IB_GID_INDEX",
    "NCCL_DEBGU": "NCCL_DEBUG",
    "nccl_debug": "NCCL_DEBUG",
    "NCCL_SOCKET_IF_NAME": "NCCL_SOCKET_IFNAME",
    "TORCH_CUDA_ALLOC_CONF": "PYTORCH_CUDA_ALLOC_CONF",
    "NCCL_P2P_NVL_CHUNKSIZE": None,  # real, though one letter from another
    "NCCL_IB_NET_LATENCY": None,
}


@pytest.mark.parametrize(("name", "meant"), NEAR.items())
def test_near_miss(name, meant):
    assert variables.near_miss(name) == meant


@pytest.mark.parametrize(
    ("setting", "fabric", "machine", "severity"),
    [
        ("FI_EFA_USE_DEVICE_RDMA=0", "efa", "p5.48xlarge", "error"),
        ("FI_EFA_USE_DEVICE_RDMA=0", "efa", "", "warning"),
        ("FI_EFA_USE_DEVICE_RDMA=0", "efa", "p3dn.24xlarge", None),
        ("FI_EFA_USE_DEVICE_RDMA=1", "efa", "p3dn.24xlarge", "error"),
        ("FI_EFA_USE_DEVICE_RDMA=maybe", "efa", "", "error"),
        ("NCCL_PROTO=Simple", "efa", "", "warning"),
        ("NCCL_PROTO=Simple", "tcpx", "", None),
        ("NCCL_ALGO=ring;allreduce:^tree,NVLS", "tcpxo", "", None),
        ("NCCL_ALGO=Rnig", "tcpxo", "", "warning"),
        ("NCCL_IB_DISABLE=1", "roce", "", "error"),
        ("NCCL_IB_DISABLE=1", "tcp", "", None),
        ("NCCL_IB_TIMEOUT=600", "roce", "", "warning"),
        ("NCCL_NET_GDR_LEVEL=pix", "gib", "", "warning"),
        ("NCCL_NET_GDR_LEVEL=5", "gib", "", None),
    ],
)
def test_verdict(setting, fabric, machine, severity):
    verdict = variables.judge(*setting.split("="), fabric, machines.find(machine))
    assert (verdict and verdict.severity) == severity


def test_one_node_needs_no_rdma():
    assert variables.judge("NCCL_IB_DISABLE", "1", "roce", multi_node=False) is None


def test_no_name_that_a_library_reads_is_called_wrong(shared):
    with (shared / "facts" / "env-names.tsv").open() as stream:
        names = [row["name"] for row in csv.DictReader(stream, delimiter="\t") if row["status"] == "current"]
    assert len(names) > 1500
    assert [name for name in names if variables.misnamed(name) or not variables.is_read(name)] == []
