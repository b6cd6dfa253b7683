"""How `status` shows the way that a subscriber's slices take."""

from concurrent.futures import ThreadPoolExecutor
from json import loads

import grpc

import unstick
from support.sidecar import succeeds
from unstick.v1 import control_pb2, model_pb2

WHY = "they do not fit in the memory budget"


def test_stored_and_staged_slices_are_told_apart(short_path):
    """The server is a stand-in, so that one status has every case."""
    status = control_pb2.GetStatusResponse()
    rows = status.runs.add(name="default").subscribers
    alike = {"connected": True, "transport": model_pb2.TRANSPORT_SHARED, "world_size": 2}
    rows.add(name="small", slices_stored=True, **alike)
    for rank in range(2):
        rows.add(name="large", rank=rank, slices_staged=WHY, **alike)
    answers = {"GetStatus": status, "GetSidecar": control_pb2.GetSidecarResponse()}
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(lambda *_, a=answer: a.SerializeToString())
        for name, answer in answers.items()
    }
    service = grpc.method_handlers_generic_handler("unstick.v1.ControlService", handlers)
    server, address = grpc.server(ThreadPoolExecutor(2), [service]), f"unix:{short_path}/s"
    server.add_insecure_port(address)
    server.start()
    try:
        text = succeeds("status", "--address", address)
        (run,) = loads(succeeds("status", "--json", "--address", address))["runs"]
        with unstick.Client(address) as client:
            records = client.status().subscribers
    finally:
        server.stop(None).wait()
    expected = [(True, None), (False, WHY), (False, WHY)]
    assert [(one["slices_stored"], one["slices_staged"]) for one in run["subscribers"]] == expected
    assert [(one.slices_stored, one.slices_staged) for one in records] == expected
    assert [line.strip() for line in text.splitlines() if "slices" in line] == [
        "small: its slices arrive at each commit",
        f"large: its slices are fetched at each load: {WHY}",
    ]
