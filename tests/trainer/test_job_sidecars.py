"""With no address, attach starts sidecars for its job, and they end with it."""

import contextlib
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import unstick
from support import toy, training
from support.job import run_job
from support.network import Network
from support.sidecar import EXECUTABLE, eventually
from unstick.trainer.options import Options
from unstick.trainer.sidecars import RankDevice, gpus_to_serve, listen_address, reachable

SCRIPT = """
import os, pathlib, sys, time, torch, torch.distributed as dist, unstick

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
unstick.attach(model, optimizer, insecure="UNSTICK_TOKEN" not in os.environ)
model(torch.ones(4)).sum().backward()
optimizer.step()
while not pathlib.Path(sys.argv[1]).exists():
    time.sleep(0.05)
dist.destroy_process_group()
"""


def descendants(pid):
    children = []
    for task in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # That thread has ended.
            children += map(int, Path(task).read_text().split())
    return children + [one for child in children for one in descendants(child)]


def command_of(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    except (FileNotFoundError, ProcessLookupError):
        return []


def sidecars_under(pid):
    return [p for p in descendants(pid) if command_of(p)[1:2] in (["host"], ["serve"])]


def assert_ended(pids):
    assert pids
    eventually(lambda: not any(map(command_of, pids)))


def holders(inside, address, env):
    words = [*inside, EXECUTABLE, "status", "--json", "--address", address]
    runs = json.loads(subprocess.check_output(words, env=env))["runs"]
    return [one for run in runs for one in run["subscribers"] if one["held"] == 2]


@pytest.mark.parametrize("secure", [True, False])
def test_a_torchrun_job_on_two_hosts_that_never_closes_its_bridge(tmp_path, secrets, secure):
    env = os.environ | (secrets.of_server() | secrets.of_client("read,publish") if secure else {})
    script, done = tmp_path / "train.py", tmp_path / "done"
    script.write_text(SCRIPT)
    logs, nodes = [tmp_path / f"log-{node}" for node in range(2)], []
    with Network() as network:
        hosts = [network.add_host() for _ in logs]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
        torchrun += ["--master-addr", hosts[0][0], "--node-rank"]
        for node, (_, inside) in enumerate(hosts):
            named = ["unshare", "--uts", "sh", "-c", f'hostname host-{node}; exec "$@"', "sh"]
            process = subprocess.Popen(
                [*inside, *named, *torchrun, str(node), script, done],
                stderr=network.enter_context(logs[node].open("w")),
                env=env | {"GLOO_SOCKET_IFNAME": "eth0"},
            )
            nodes.append(network.enter_context(process))
            network.callback(process.terminate)

        address = eventually(lambda: re.search(r"UNSTICK_ADDRESS=(\S+)\n", logs[0].read_text()))[1]
        assert address.startswith(f"{hosts[0][0]}:")
        eventually(lambda: len(holders(hosts[1][1], address, env)) == 2)
        ranks = holders(hosts[1][1], address, env)
        assert [one["transport"] for one in ranks] == ["shared", "shared"]
        assert len({one["sidecar"] for one in ranks}) == 2
        started = [sidecars_under(node.pid) for node in nodes]
        done.touch()
        assert [node.wait(60) for node in nodes] == [0, 0], [log.read_text() for log in logs]
    for pids in started:
        assert_ended(pids)


def test_two_jobs_on_one_host_do_not_collide():
    models = [toy.Toy(seed) for seed in (0, 1)]
    with (
        unstick.attach(models[0], training.adam(models[0])) as first,
        unstick.attach(models[1], training.adam(models[1])) as second,
    ):
        assert first.publish() == second.publish() == 1
        for model, bridge in zip(models, (first, second), strict=True):
            training.assert_computes_with(model, training.served(bridge.address))
        started = sidecars_under(os.getpid())
    assert_ended(started)
    assert not Path(first.address.removeprefix("unix:")).parent.exists()


def two_hosts(**options):
    """Two torchrun nodes, as far as attach can tell."""
    os.environ["GROUP_RANK"] = str(training.rank())
    model = toy.fsdp2(toy.Toy())
    optimizer = training.adam(model)
    return model, optimizer, unstick.attach(model, optimizer, **options)


def left_running():
    bridge = two_hosts(listen="127.0.0.1:0")[2]
    bridge.publish()
    folders = [Path(f"/proc/{pid}/fd/2").resolve().parent for pid in sidecars_under(os.getpid())]
    return sidecars_under(os.getpid()), folders[0]


def test_they_end_when_the_job_is_killed():
    for pids, folder in run_job(2, left_running):
        assert_ended(pids)
        assert folder.name.startswith("unstick-job-")
        shutil.rmtree(folder)


def losing_the_sidecars():
    model, optimizer, bridge = two_hosts(listen="127.0.0.1:0")
    with bridge, warnings.catch_warnings():
        warnings.simplefilter("ignore", unstick.UnstickWarning)
        training.train(model, optimizer)
        assert bridge.version == 2
        with unstick.Client(bridge.address) as client:
            assert len(client.sidecars()) == 2
        training.barrier()
        # Both ranks may have chosen either sidecar, as they have one host name.
        (own,) = (pid for pid in sidecars_under(os.getpid()) if command_of(pid)[1] == "serve")
        os.kill(own, signal.SIGKILL)
        for step in (2, 3):
            training.train(model, optimizer)
            expected = training.rounded(training.gathered(model), step)
            training.assert_computes_with(model, expected)
        assert bridge.wait_for_engines(0).step == 3
        training.assert_same(training.served(bridge.address), expected)
        training.barrier()


def test_killed_sidecars_are_restarted_and_all_ranks_publish_again():
    run_job(2, losing_the_sidecars)


def without_consent():
    with pytest.raises(unstick.RefusedError, match=r"spans 2 hosts.*insecure=True"):
        two_hosts()
    with pytest.raises(unstick.UnavailableError, match=r"did not start.*nowhere"):
        two_hosts(listen="nowhere")
    assert not sidecars_under(os.getpid())


def test_the_network_needs_consent_and_a_failed_start_raises_on_every_rank():
    run_job(2, without_consent)


def test_a_missing_executable(monkeypatch, tmp_path):
    monkeypatch.setattr("unstick._executable._PACKAGED", tmp_path / "unstick")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    model = toy.Toy()
    with pytest.raises(unstick.UnavailableError, match="there is no `unstick` beside"):
        unstick.attach(model, training.adam(model))


def test_the_first_rank_of_each_host_serves_its_gpus():
    devices = [
        RankDevice("a", "x"),
        RankDevice("b", "z"),
        RankDevice("a", "y"),
        RankDevice("a", "y"),
        RankDevice("c", None),
    ]
    assert [gpus_to_serve(devices, rank) for rank in range(5)] == [
        ["x", "y"],
        ["z"],
        None,
        None,
        [],
    ]


def test_addresses(monkeypatch):
    assert listen_address(Options(), hosts=1) is None
    assert listen_address(Options(insecure=True), hosts=2) == "0.0.0.0:0"
    monkeypatch.setenv("MASTER_ADDR", "node-0")
    assert reachable("0.0.0.0:5") == "node-0:5"
    assert reachable("unix:/s") == "unix:/s"
