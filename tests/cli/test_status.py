"""How `status` shows the way that a subscriber's slices take, and a trainer's waits."""

from concurrent.futures import ThreadPoolExecutor
from json import loads

import grpc

import unstick
from support.sidecar import eventually, succeeds
from support.weights import BF16, masters
from unstick.v1 import control_pb2, model_pb2, stats_pb2

WHY = "they do not fit in the memory budget"


def test_it_says_whom_the_trainer_waited_for_and_what_doctor_notes(sidecar, spawn):
    with unstick.Publisher(sidecar.address) as trainer, unstick.Client(sidecar.address) as client:
        trainer.publish({"w": masters(10)}, 1)
        assert "waited" not in sidecar.cli("status")
        wait = stats_pb2.ReportWaitRequest(version=1, seconds=2.5, waited_for="engine gen")
        answer = stats_pb2.ReportWaitResponse
        client._connection.call("ReportWait", wait, answer, 60, service="StatsService")
        trainer.publish({"w": masters(10)}, 2)
        assert "at version 1, the trainer waited 2.5 s for engine gen" in sidecar.cli("status")

        engine = spawn(unstick.Subscriber, sidecar.address, name="gen")
        engine.begin("load_into", {"w": masters(10).astype(BF16)}).result()
        eventually(lambda: sidecar.subscriber("gen")["heartbeats"])
        engine.kill()
        eventually(lambda: "note: Subscriber 'gen' vanished" in sidecar.cli("status"))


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
