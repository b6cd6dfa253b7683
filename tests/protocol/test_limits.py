"""docs/limits.md says what the code does, and a request past a limit harms nobody."""

import fcntl
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support import wire
from support.sidecar import ROOT
from support.weights import chunk, masters, publish
from unstick.v1 import model_pb2

SOURCES = [
    "common/model/*limits.h",
    "common/checkpoint/*.*",
    "proto/*.h",
    "bridge/coordinator/cluster.cc",
    "bridge/sidecar/*.cc",
]


def number(text):
    """Of the docs or of C++."""
    text = re.sub(r"uint64_t|[{}', ]", "", text).replace("MiB", "<<20").replace("GiB", "<<30")
    base, _, shift = text.replace("2^", "1<<").partition("<<")
    return int(base) << int(shift or 0)


def documented():
    limits = {}
    for row in (ROOT / "docs/limits.md").read_text().splitlines():
        if names := re.findall(r"`(k[A-Z]\w+)`", row):
            numbers = re.findall(r"\d[\d,^]*(?: [MG]iB)?", row.split("|")[2])
            limits.update(zip(names, map(number, numbers), strict=True))
    return limits


LIMITS = documented()
(W,) = wire.layout("float32", 4)["shards"]


def test_the_table_has_the_values_of_the_source():
    text = "".join(path.read_text() for pattern in SOURCES for path in ROOT.glob(pattern))
    constants = dict(re.findall(r"constexpr \w+ (k\w+) = ([^;]+);", text))
    assert {name: number(constants[name]) for name in LIMITS} == LIMITS
    assert {name for name in constants if name.startswith("kMax")} <= set(LIMITS)


def corner():
    """A box of 2^28 strips, in a request of a hundred bytes."""
    box = {"offset": [0] * 30, "extent": [2] * 30}
    return {"shards": [W | {"shape": [3] * 30, "box": box}]}


LAYOUTS = {
    "kMaxNameBytes": lambda n: {"shards": [W | {"name": "w" * n}]},
    "kMaxDimensions": lambda n: {"shards": [W | {"box": {"extent": [1] * n}}]},
    "kMaxShardsPerRank": lambda n: model_pb2.Layout.FromString(b"\n\0" * n),
    "kMaxStripsPerRank": lambda _: corner(),
    "kMaxTiedNames": lambda n: {"shards": [W], "ties": [{"names": ["w"] * n}]},
}


def test_layouts_of_publishers_and_subscribers(sidecar):
    with wire.publisher(sidecar) as trainer, wire.subscriber(sidecar) as engine:
        for name, make in LAYOUTS.items():
            request = {"layout": make(LIMITS[name] + 1)}
            for answer in (trainer.ask(begin=request), engine.ask(load=request)):
                assert re.search(f"(limit of|1 to) {LIMITS[name]}", answer.failure.message), name
    assert publish(sidecar, {"w": masters(4)}) == 1


JOINS = {
    "kMaxNameBytes": lambda n: {"launch": "a" * n},
    "kMaxWorldSize": lambda n: {"world_size": n},
    "kMaxKeepPatterns": lambda n: {"settings": {"keep": {"patterns": map(str, range(n))}}},
    "kMaxModelFiles": lambda n: {"files": [{"name": f"{i}.txt"} for i in range(n)]},
    "kMaxFileNameBytes": lambda n: {"files": [{"name": ".txt".rjust(n, "a")}]},
}


def test_a_join_is_taken_at_each_limit_and_refused_past_it(sidecar):
    for name, make in JOINS.items():
        wire.publisher(sidecar, **make(LIMITS[name])).close()
        join = {"world_size": 1, "transport": model_pb2.TRANSPORT_STREAM} | make(LIMITS[name] + 1)
        with (
            wire.Stream(sidecar, "Publish") as stream,
            pytest.raises(grpc.RpcError, match=f"(limit of|1 to) {LIMITS[name]}"),
        ):
            stream.ask(join=join)


def test_a_load_cannot_ask_for_one_tensor_without_end(sidecar):
    count = 2**19
    publish(sidecar, {"w": masters(count)})
    (whole,) = wire.layout("bfloat16", count)["shards"]
    most = LIMITS["kFreeLoadBytes"] // (2 * count)
    with wire.subscriber(sidecar) as engine:
        failure = engine.ask(load={"layout": {"shards": [whole] * (most + 1)}}).failure
        assert f"{LIMITS['kMaxModelsPerLoad']} times the model's 1.0 MiB" in failure.message
        assert engine.ask(load={"layout": {"shards": [whole] * most}}).HasField("offer")


def test_a_load_cannot_fall_into_countless_pieces(serve):
    """The shards and the slices are one strip each, but they cross."""
    head = serve()
    member = serve("--join", head.address)
    values = masters(2**12, 4, 4)

    def send(rank):
        shard = chunk(values, rank, 2, axis=2)
        return publish([head, member][rank], {"w": shard}, rank=rank, world_size=2)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(send, range(2))) == [1, 1]
    box = {"offset": [0, 0, 0], "extent": [len(values), 2, 4]}
    (rows,) = wire.layout("bfloat16", 0, shape=values.shape, box=box)["shards"]
    slices = [rows] * (LIMITS["kMaxPiecesPerLoad"] // (2 * len(values)) + 1)
    with wire.subscriber(head) as engine:
        engine.ask(load={"layout": {"shards": slices}})
        assert "pieces of one load are above" in engine.receive().failure.message


def test_a_report_cannot_fill_the_status(sidecar):
    with wire.subscriber(sidecar) as engine:
        for name, report in {
            "kMaxReportBytes": {"received": ["a" * LIMITS["kMaxReportBytes"]]},
            "kMaxReportErrorBytes": {"error": "a" * (LIMITS["kMaxReportErrorBytes"] + 1)},
        }.items():
            assert f"limit of {LIMITS[name]}" in engine.ask(report=report).failure.message
        assert len(sidecar.cli("status", "--json")) < 10_000


def test_a_masters_file_of_holes_is_not_read(sidecar):
    size = 2**20
    replicas = LIMITS["kFreeFileBytes"] // size + 1
    begin = {
        "layout": {"shards": wire.layout("float32", size // 4)["shards"] * replicas},
        "file_offsets": range(0, size * replicas, size),
        "timeout_seconds": 60,
    }
    with (
        open(os.memfd_create("", os.MFD_ALLOW_SEALING), "w+b") as file,
        wire.publisher(sidecar, transport=model_pb2.TRANSPORT_SHARED) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer,
    ):
        file.truncate(size * replicas)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        ticket = stream.ask(begin=begin).ready.plan.file_ticket
        peer.connect(sidecar.address.removeprefix("unix:") + ".fd")
        socket.send_fds(peer, [ticket.encode()], [file.fileno()])
        assert peer.recv(9) == b"ok"
        stream.ask(chunk={})
        assert "only 0 B of the masters' file" in stream.ask(finish={}).failure.message
        assert os.fstat(file.fileno()).st_blocks == 0


def field(number, content):
    length = model_pb2.FlatRange(start=len(content)).SerializeToString()[1:]
    return bytes([number << 3 | 2]) + length + content


def test_a_request_of_too_many_fields_is_not_parsed(sidecar):
    most = LIMITS["kMaxRequestFields"]
    with grpc.insecure_channel(sidecar.address) as channel:
        call = channel.unary_unary("/unstick.v1.ControlService/GetSidecar")
        assert call(field(15, bytes(2 * most)))  # As long, but one field.
        with pytest.raises(grpc.RpcError, match=f"limit of {most}"):
            call(b"\x78\0" * (most + 1))
        # A Begin with empty shards. If it were parsed, it would be out of order.
        begin = field(2, field(2, b"\n\0" * most))
        stream = channel.stream_stream("/unstick.v1.WeightService/Publish")
        assert list(stream(iter([begin]))) == []
    assert publish(sidecar, {"w": masters(4)}) == 1


def test_nothing_is_unpickled():
    loaders = (
        r"\b(pickle|dill|marshal|shelve|joblib)\b|\b(torch|np|numpy)\.load\b|\w+_object(_list)?\("
    )
    found = {
        (path.name, match[0])
        for path in (ROOT / "clients/python").rglob("*.py")
        for match in re.finditer(loaders, re.sub(r'(?s)""".*?"""|#[^\n]*', "", path.read_text()))
    }
    # SGLang's ranks compare errors over its own channel, as they do all their requests.
    assert found == {("sglang.py", "control_request_all_gather_object(")}
