"""Neither client reports a success that a sidecar's answers do not bear out."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import unstick
from support.weights import BF16, masters
from unstick.v1 import control_pb2, weights_pb2

PLAN = {"shard_offsets": [0, 64], "size": 128, "chunk_size": 64, "slots": 1}
PIECE = {"length": 4, "rows": 1}
BITS = b"12345678"
RING_BYTES = 64

ACKNOWLEDGED = {"acknowledged": {}}
COMMITTED = {"committed": {"number": 1, "step": 7}}


def ready(**changes):
    return {"ready": {"plan": PLAN | changes}}


def offer(number=1):
    return {"offer": {"version": {"number": number}}}


def batch(**changes):
    return {"batch": {"data": BITS, "pieces": [PIECE], "last": True} | changes}


# The answers to each kind of request.
HONEST = {
    "join": [{"joined": {}}],
    "begin": [ready()],
    "chunk": [{"chunk_taken": {}}],
    "finish": [COMMITTED],
    "open": [{"opened": {}}],
    "heartbeat": [],
    "load": [offer(), batch()],
    "acknowledge": [ACKNOWLEDGED],
    "declare": [ACKNOWLEDGED],
    "report": [ACKNOWLEDGED],
}


def _stream(script, request_type, response_type):
    def answer(requests, _):
        for request in requests:
            yield from (response_type(**one) for one in script[request.WhichOneof("kind")])

    return grpc.stream_stream_rpc_method_handler(
        answer, request_type.FromString, response_type.SerializeToString
    )


@contextlib.contextmanager
def _buffer_socket(path):
    """Gives a buffer of RING_BYTES for any ticket."""

    def hand_out():
        with contextlib.suppress(OSError), open(os.memfd_create("ring"), "wb") as ring:
            ring.truncate(RING_BYTES)
            while True:
                with listener.accept()[0] as peer:
                    peer.recv(128)
                    socket.send_fds(peer, [b"ok"], [ring.fileno()])

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        thread = threading.Thread(target=hand_out)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.fixture
def script():
    """A test may change it while the sidecar runs."""
    return dict(HONEST)


@pytest.fixture
def address(script, short_path):
    greeting = control_pb2.GetSidecarResponse(sidecar={"id": "scripted"}).SerializeToString()
    control = {"GetSidecar": grpc.unary_unary_rpc_method_handler(lambda *_: greeting)}
    weights = {
        "Publish": _stream(script, weights_pb2.PublishRequest, weights_pb2.PublishResponse),
        "Subscribe": _stream(script, weights_pb2.SubscribeRequest, weights_pb2.SubscribeResponse),
    }
    services = [
        grpc.method_handlers_generic_handler("unstick.v1.ControlService", control),
        grpc.method_handlers_generic_handler("unstick.v1.WeightService", weights),
    ]
    with ThreadPoolExecutor(4) as pool, _buffer_socket(f"{short_path}/s.fd"):
        server = grpc.server(pool, services)
        server.add_insecure_port(f"unix:{short_path}/s")
        server.start()
        yield f"unix:{short_path}/s"
        server.stop(None).wait()


def test_a_publisher_takes_no_wrong_answer_for_a_commit(client, address, script):
    wrong_plans = [
        {"shard_offsets": [0]},
        {"shard_offsets": [64, 0]},
        {"shard_offsets": [0, 60]},
        {"shard_offsets": [0, 66], "size": 130},
        {"shard_offsets": [0, 2**64 - 64]},
        {"size": 124},
        {"chunk_size": 0},
        {"chunk_size": 62},
        {"slots": 0},
    ]
    lies = [("begin", ready(**plan), "plan does not fit the shards") for plan in wrong_plans]
    lies += [
        ("begin", ready(slots=2, ring={"ticket": "t", "size": 64}), "ring is too small"),
        ("begin", ready(ring={"ticket": "t", "size": 128}), "64 bytes was announced as 128"),
        ("begin", COMMITTED, "out of order: committed instead of ready"),
        ("begin", {}, "out of order: an unknown message instead of ready"),
        ("chunk", COMMITTED, "out of order: committed instead of chunk_taken"),
        ("finish", {"chunk_taken": {}}, "out of order: chunk_taken instead of committed"),
        ("finish", {"committed": {"number": 1, "step": 6}}, "committed step 6 instead of 7"),
        ("finish", {"failure": {"message": "it has no code"}}, "it has no code"),
    ]
    with client.Publisher(address, timeout=10) as trainer:
        for number, (request, answer, cause) in enumerate(lies):
            # New names make it ask for a new plan.
            tensors = {f"{name}{number}": masters(16) for name in "ab"}
            script[request] = [answer]
            with pytest.raises(unstick.UnstickError, match=cause):
                trainer.publish(tensors, 7)
            script.update(HONEST)
            assert trainer.publish(tensors, 7) == 1


@pytest.mark.parametrize(
    ("request_kind", "answers", "cause", "held"),
    [
        ("load", [ACKNOWLEDGED], "out of order: acknowledged instead of offer", 1),
        ("load", [offer(2), batch()], "offered version 2 instead of 1", 1),
        ("load", [offer(), ACKNOWLEDGED], "acknowledged instead of batch", None),
        ("load", [offer(), batch(last=False), ACKNOWLEDGED], "acknowledged instead of batch", None),
        ("load", [offer(), batch(data=BITS[:7])], "out of bounds", None),
        ("load", [offer(), batch(pieces=[PIECE | {"slice_offset": 1}])], "out of bounds", None),
        ("load", [offer(), batch(pieces=[PIECE | {"slice": 1}])], "out of bounds", None),
        ("acknowledge", [offer()], "out of order: offer instead of acknowledged", None),
        ("acknowledge", [{"failure": {"message": "it has no code"}}], "it has no code", None),
    ],
)
def test_a_subscriber_takes_no_wrong_answer_for_a_load(
    client, address, script, request_kind, answers, cause, held
):
    memory = np.zeros(5, BF16)
    with client.Subscriber(address, timeout=10) as engine:
        assert engine.load_into({"w": memory[:4]}) == 1
        script[request_kind] = answers
        with pytest.raises(unstick.UnstickError, match=cause):
            engine.load_into({"w": memory[:4]}, version=1)
        assert engine.held == held
        script.update(HONEST)
        assert engine.load_into({"w": memory[:4]}) == engine.held == 1
    assert memory.tobytes() == BITS + bytes(2)


def test_a_session_does_not_start_on_a_wrong_answer(client, address, script):
    script.update(join=[COMMITTED], open=[ACKNOWLEDGED])
    with pytest.raises(unstick.UnstickError, match="committed instead of joined"):
        client.Publisher(address)
    with pytest.raises(unstick.UnstickError, match="acknowledged instead of opened"):
        client.Subscriber(address)


def test_a_report_or_a_declaration_counts_only_once_it_is_acknowledged(client, address, script):
    target = {"w": np.zeros(4, BF16)}
    with client.Subscriber(address, timeout=10) as engine:
        engine.load_part(target, version=1)
        script.update(report=[offer()], open=[{"failure": {"code": 7, "message": "not now"}}])
        with pytest.raises(unstick.UnstickError, match="offer instead of acknowledged"):
            engine.report(version=1)
        assert engine.held is None
        for _ in range(2):  # The first must not leave half a session behind.
            with pytest.raises(unstick.DeniedError, match="not now"):
                engine.declare(target)
        script.update(HONEST)
        engine.report(version=1)
        assert engine.held == 1
