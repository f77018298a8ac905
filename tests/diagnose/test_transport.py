import pytest

from rankup.tools.diagnose.transport import TransportReader, is_noise


def info(text, host="a"):
    return f"{host}:12:34 [0] NCCL INFO {text}"


def channel(path, host="a"):
    return info(f"Channel 00/0 : 7[7] -> 8[0] [send] via NET/{path}", host)


EFA = [
    info("NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)"),
    info("Using network Libfabric"),
]
IB = [
    info("NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB/SHARP [RO]; OOB eth0:10.0.0.1<0>"),
    info("Using network IBext_v8"),
]
CASES = {
    "silence": (["loss 0.1", info("Bootstrap : Using eth0:10.0.0.1<0>")], None, None),
    "a loaded plugin is not a choice": ([info("NET/Plugin: Loaded net plugin Libfabric (v10)")], None, None),
    "sockets": (
        [info("NET/Socket : Using [0]eth0:10.0.0.1<0>"), info("Using network Socket")],
        "socket",
        None,
    ),
    "efa before any channel": (EFA, "efa", 32),
    "efa direct": ([*EFA, channel("Libfabric/0(5)/GDRDMA(PCI)/Shared")], "efa+gdr", 32),
    "one staged channel": ([*EFA, channel("Libfabric/0/GDRDMA"), channel("Libfabric/1")], "efa", 32),
    "provider unseen": ([info("Using network AWS Libfabric")], "libfabric", None),
    "libfabric over tcp": ([info("NET/OFI Selected Provider is tcp;ofi_rxm"), EFA[1]], "libfabric-tcp", None),
    "rccl": ([*IB, channel("IBext_v8/0/GDRDMA comm 0x55 nRanks 16")], "infiniband+gdr", 2),
    "fused ports": ([info("NET/IB : Using [0]mlx5_0+mlx5_1:1/RoCE [RO]"), IB[1]], "roce", 2),
    "grouped ports": ([info("NET/IB : Using [0]={[0] a:1/RoCE, [1] b:1/RoCE} [RO]"), IB[1]], "roce", 2),
    "nccl 2.4": ([info("Ring 00 : 7 -> 8 [send] via NET/IB/0/GDRDMA")], "ib+gdr", None),
    "tcpx": ([info("Using network GPUDirectTCPX_v7")], "tcpx", None),
    "tcpxo": ([info("Using network FasTrak")], "tcpxo", None),
    "gib": ([info("NET/gIB : Using [0]mlx5_0:1/RoCE"), info("Using network gIB")], "gib", 1),
    "the slowest host decides": ([*EFA, info("Using network Socket", "b")], "socket", 32),
    "colour and a tag": (["[1,0]<stdout>:" + info("Using network Socket\x1b[0m\r")], "socket", None),
}


@pytest.mark.parametrize(("lines", "label", "nics"), CASES.values(), ids=CASES)
def test_reads_the_transport(lines, label, nics):
    reader = TransportReader(lines)
    assert (reader.label, reader.nics) == (label, nics)


def test_a_fallback_names_only_the_host_that_fell_back():
    reader = TransportReader([*EFA, info("Using network Socket", "b"), channel("Socket/0", "b")])
    [shortfall] = reader.shortfalls("efa", gpudirect=True, nics=32)
    assert (shortfall.message, shortfall.hosts) == ("NCCL uses socket on b, not efa", ("b",))
    assert shortfall.evidence == info("Using network Socket", "b")
    assert reader.shortfalls("tcp") == []


def test_host_copies_and_missing_nics_count_only_where_the_machine_has_them():
    reader = TransportReader([*IB, channel("IBext_v8/0")])
    assert reader.shortfalls("roce", nics=2) == []
    assert [s.check for s in reader.shortfalls("infiniband", gpudirect=True, nics=8)] == ["gpudirect", "nics"]


def test_a_refused_plugin_is_a_wrong_transport():
    reader = TransportReader()
    assert reader.feed("a:1:2 [0] net.cc:579 NCCL WARN Error: network AWS Libfabric not found.", "node-3")
    assert [s.message for s in reader.shortfalls("efa")] == ["NCCL could not start efa on node-3"]


def test_silence_proves_nothing():
    assert TransportReader(["hello"]).shortfalls("efa", gpudirect=True, nics=32) == []


def test_warnings_are_never_noise():
    assert is_noise(info("Connected all rings"))
    assert not is_noise("a:1:2 [0] misc/socket.cc:49 NCCL WARN Connection closed")
    assert not is_noise("step 1 loss 0.3")
