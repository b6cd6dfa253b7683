"""Processes that ask the coordinator what it believes. No fault is aimed at them."""

import contextlib
import functools
import time

import unstick
from faults import workload
from faults.clients import DEADLINES, blank_ranks
from faults.limits import LONGEST_CALL, LONGEST_DELAY
from unstick.v1 import control_pb2


def persist(attempt):
    """The harness has the deadline."""
    while True:
        with contextlib.suppress(unstick.UnstickError):
            if result := attempt():
                return result
        time.sleep(0.05)


def _note_records(note, client, after, **fields):
    for version in client.versions(after=after):
        note("record", version=version.number, step=version.step, digest=version.digest, **fields)
        after = version.number
    return after


def _verified(status):
    rows = [(one, one.held) for one in status.subscribers if one.name.startswith("subscriber")]
    rows += [(one, one.serving) for one in status.engines]
    return {(one.name, held) for one, held in rows if held and one.verification == "read-back"}


def _memory(client):
    request, response = control_pb2.GetStatusRequest(), control_pb2.GetStatusResponse
    members = client._connection.call("GetStatus", request, response, workload.TIMEOUT).members
    return {(member.sidecar.name, member.sidecar.memory_used) for member in members}


def watch(note, address):
    client = persist(lambda: unstick.Client(address, **DEADLINES))
    newest, shown, sizes = 0, set(), set()
    while True:
        with contextlib.suppress(unstick.UnstickError):
            newest = _note_records(note, client, newest)
            began = time.monotonic()
            if runs := [one.name for one in client.runs() if one.current and one.name != "default"]:
                note("listed", began=began, runs=runs[:50])
            before, shown = shown, _verified(client.status())
            for name, version in shown - before:
                note("shown", name=name, version=version)
            for name, size in _memory(client) - sizes:
                note("memory", name=name, bytes=size)
                sizes.add((name, size))
        time.sleep(0.5)


def add_engines(note, address, engines):
    client = persist(lambda: unstick.Client(address, **DEADLINES))
    for name, (url, sidecar) in engines.items():
        options = {"name": name, "sidecar": sidecar, "timeout": workload.ENGINE_TIMEOUT}
        persist(functools.partial(client.add_engine, url, **options))


def wait_for_engines(note, address, awaited):
    """Lifts the spacing of updates, which after a stalled one is three times the stall."""
    client = persist(lambda: unstick.Client(address, **DEADLINES))
    while True:
        if version := int(awaited[0]):
            with contextlib.suppress(unstick.UnstickError):
                client.wait_for_engines(version, timeout=workload.TIMEOUT)
        time.sleep(0.05)


def read_memory(note, address):
    for name, size in persist(lambda: _memory(unstick.Client(address))):
        note("memory", name=name, bytes=size, rested=True)


def read_folders(note, _address, disk):
    """Sidecars remove a deleted run's files within moments of hearing of it."""
    deadline = time.monotonic() + LONGEST_DELAY
    while (
        found := list(disk.glob("*/*/run-visit-*/**/*.weights"))
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    runs = {part.removeprefix("run-") for path in found for part in path.parts if "visit-" in part}
    note("listed", began=deadline - LONGEST_DELAY, runs=sorted(runs)[:50], on_disk=True)


def read_ledger(note, address):
    persist(lambda: _note_records(note, unstick.Client(address), 0, final=True))


def probe(note, address, sidecar, on_disk, orderly):
    """With no trainer at work: does the record tell the truth about the weights?"""
    ranks = blank_ranks("probe")
    patience = LONGEST_CALL if orderly else 1 if on_disk else 0  # For them to be read back.

    def attempt():
        with unstick.Client(address) as client, unstick.Subscriber(sidecar, **DEADLINES) as loader:
            members = [one for one in client.sidecars() if one.lost is None]
            if len(members) < len(workload.named("sidecar")):
                return None
            before, bits = client.status().current, None
            with contextlib.suppress(unstick.NotFoundError):
                loader.load_into(ranks[0], version=before, timeout=patience)
                bits = workload.bits_of(ranks)
            after = client.status().current
            if (after, after.weights_held) != (before, before.weights_held):
                return None
            return {"version": before.number, "held": before.weights_held, "bits": bits}

    note("probe", orderly=orderly, **persist(attempt))
