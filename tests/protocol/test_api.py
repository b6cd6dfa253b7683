"""The API as any gRPC client sees it, including clients that break its rules."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from support import wire
from support.weights import fetch, masters, publish

BEGIN = {"step": 1, "layout": wire.layout("float32", 2000), "timeout_seconds": 5}


def test_health_and_reflection(sidecar):
    with grpc.insecure_channel(sidecar.tcp, [("grpc.enable_http_proxy", 0)]) as channel:
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        (reply,) = stub.ServerReflectionInfo(iter([request]))
        ours = {"unstick.v1.WeightService", "unstick.v1.ControlService"}
        assert ours <= {service.name for service in reply.list_services_response.service}
        for service in ["", *ours]:
            check = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(check)
            assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([{"chunk": {}}], "out of order"),
        ([{"finish": {}}], "out of order"),
        ([{}], "out of order"),
        ([{"begin": BEGIN}, {"begin": BEGIN}], "out of order"),
        ([{"begin": BEGIN | {"timeout_seconds": float("nan")}}], "timeout must be"),
        ([{"begin": BEGIN}, {"chunk": {"offset": 4096, "data": bytes(3904)}}], "not the next"),
        ([{"begin": BEGIN}, {"chunk": {"data": bytes(4097)}}], "4097 bytes, not 4096"),
    ],
)
def test_a_breach_ends_only_that_stream(sidecar, requests, cause):
    with wire.publisher(sidecar) as stream:
        for request in requests[:-1]:
            stream.ask(**request)
        with pytest.raises(grpc.RpcError, match=cause):
            stream.ask(**requests[-1])
    assert publish(sidecar, {"w": masters(2000)}) == 1


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ({"dtype": 99}, "unknown dtype"),
        ({"shape": [2**63, 2]}, "above the limit"),
        ({"shape": [2**40]}, "--memory-budget"),
        ({"range": {"start": 2**64 - 1, "count": 2}}, "do not fit"),
        ({"box": {"offset": [0, 0], "extent": [1]}}, "does not fit"),
        ({"name": ""}, "tensor name"),
    ],
)
def test_a_lying_layout_is_refused_and_is_not_remembered(sidecar, shard, cause):
    layout = {"shards": [BEGIN["layout"]["shards"][0] | shard]}
    with wire.publisher(sidecar) as stream:
        assert cause in stream.ask(begin=BEGIN | {"layout": layout}).failure.message
        assert "no layout" in stream.ask(begin={"step": 1}).failure.message


def test_a_step_with_chunks_missing_is_refused(sidecar):
    publish(sidecar, {"w": masters(2000)}, 0)
    with wire.publisher(sidecar) as stream:
        stream.ask(begin=BEGIN)
        stream.ask(chunk={"data": bytes(4096)})
        assert "only 4096 of 8000 bytes" in stream.ask(finish={}).failure.message
    assert fetch(sidecar)["w"].all()


def test_a_descriptor_needs_a_live_ticket_and_a_silent_client_blocks_nobody(sidecar):
    def connect():
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        peer.settimeout(60)
        peer.connect(sidecar.address.removeprefix("unix:") + ".fd")
        return peer

    def descriptors_for(ticket):
        with connect() as peer:
            peer.send(ticket.encode())
            descriptors = socket.recv_fds(peer, 128, 1)[1]
        for descriptor in descriptors:
            socket.close(descriptor)
        return len(descriptors)

    publish(sidecar, {"w": masters(10)})
    with wire.subscriber(sidecar) as engine:
        ticket = wire.start_load(engine, 10)[1].buffer.ticket
        with connect() as silent:
            assert [descriptors_for(t) for t in [ticket, ticket[:-1], "x" * 5000]] == [1, 0, 0]
            silent.setblocking(False)
            with pytest.raises(BlockingIOError):  # They did not wait until it was dropped.
                silent.recv(1)
        wire.acknowledge(engine, 0)
        assert descriptors_for(ticket) == 0
