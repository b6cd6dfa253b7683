"""Trainer ranks and subscribers. Each runs in a process of its own, and notes all its calls."""

import dataclasses
import itertools
import os
import time

import numpy as np

import unstick
from faults import points, workload
from support.weights import BF16
from unstick._connection import Session

DEADLINES = {"timeout": workload.TIMEOUT, "connect_timeout": workload.CONNECT_TIMEOUT}
_PAUSE_AFTER_ERROR = 0.05


def own_copies(tensors, cuts):
    return [
        {name: dataclasses.replace(shard, data=shard.data.copy()) for name, shard in shards.items()}
        for shards in workload.cut_up(tensors, cuts)
    ]


def blank_ranks(who):
    blank = {
        name: np.zeros(shape, np.float32 if name in workload.KEPT else BF16)
        for name, shape in workload.SHAPES.items()
    }
    return own_copies(blank, workload.CUTS[who])


def _failure(error):
    return {"error": type(error).__name__, "message": str(error)[:1000]}


def _overhear(on_message):
    """Shows each message of this process's sessions, as it is sent or has been received."""
    send, receive = Session.send, Session.receive

    def sending(session, request):
        on_message(request)
        send(session, request)

    def receiving(session, timeout):
        response = receive(session, timeout)
        on_message(response)
        return response

    Session.send, Session.receive = sending, receiving


def _has(message, field):
    return field in message.DESCRIPTOR.fields_by_name and message.HasField(field)


def train(note, address, launch, rank, steps, pause):
    """`steps` has each rank's next one, and stands in for the trainer's own collectives."""
    _overhear(lambda message: _has(message, "chunk") and points.reach("trainer.sending"))
    cuts = [workload.trainer_cut(launch, rank)]
    (shards,) = own_copies(workload.masters(launch, 0), cuts)
    if launch % 3 == 0:
        shards = unstick.shared_copy(shards)
    publisher = None
    while True:
        step = int(steps.max())
        for name, shard in workload.cut_up(workload.masters(launch, step), cuts)[0].items():
            shards[name].data[...] = shard.data
        call = {"pid": os.getpid(), "op": "publish", "launch": launch, "step": step}
        note("call", **call)
        try:
            publisher = publisher or unstick.Publisher(
                address,
                seed=workload.SEED,
                keep=workload.KEPT,
                rank=rank,
                world_size=len(steps),
                launch=f"launch-{launch}",
                **DEADLINES,
            )
            version = publisher.publish(shards, step)
            result = {"version": version.number, "digest": version.digest}
            steps[rank] = step + 1
        except unstick.UnstickError as error:
            result = _failure(error)
        note("return", **call, **result, bits=workload.bits_of([shards]))
        if result.get("error") == "ShutOutError":
            return
        if "error" in result:
            time.sleep(_PAUSE_AFTER_ERROR)
        pause.take()


def subscribe(note, who, rollout, address, **options):
    ranks, offer = blank_ranks(who), {}

    def on_message(message):
        if _has(message, "offer"):
            offer.update(version=message.offer.version.number, t=time.monotonic())
        elif _has(message, "batch"):
            points.reach("subscriber.writing")
        elif _has(message, "acknowledge"):
            seconds, bits = time.monotonic() - offer["t"], workload.bits_of(ranks)
            note("read_back", pid=os.getpid(), version=offer["version"], seconds=seconds, bits=bits)

    _overhear(on_message)
    subscriber = None
    call = {"pid": os.getpid(), "op": "load"}
    for count in itertools.count():
        note("call", **call)
        try:
            subscriber = subscriber or unstick.Subscriber(address, name=who, **DEADLINES, **options)
            version = subscriber.load_into(ranks[0], newer_than=subscriber.held)
            result = {"version": version.number, "digest": version.digest, "step": version.step}
        except unstick.UnstickError as error:
            result = _failure(error) | {"held": subscriber and subscriber.held}
        note("return", **call, **result, bits=workload.bits_of(ranks))
        if "error" in result:
            time.sleep(_PAUSE_AFTER_ERROR)
        elif count % 16 == 0:
            # A load would skip this tensor, so only the read-back can find the damage.
            ranks[0]["frozen"].data.flat[0] += 1
            note("scribble")
        rollout.take()
