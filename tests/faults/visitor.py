"""Small runs that come and go beside the job, each on the next sidecar. No fault is aimed at it."""

import contextlib
import itertools

import numpy as np

import unstick
from faults import workload
from faults.clients import DEADLINES
from faults.observers import persist
from support.weights import BF16


def _use(note, run, sidecar):
    """Two steps, and back to the first."""
    tensor = {workload.VISITED: np.zeros(workload.SHAPES[workload.VISITED], BF16)}
    with (
        unstick.Client(sidecar, run=run, **DEADLINES) as client,
        unstick.Publisher(sidecar, run=run, seed=workload.SEED, **DEADLINES) as publisher,
        unstick.Subscriber(sidecar, run=run, **DEADLINES) as subscriber,
    ):

        def publish(step):
            return publisher.publish({n: workload.masters(0, step)[n] for n in tensor}, step)

        first = publish(1)
        client.pin(first)
        publish(2)
        back = client.rollback(first)
        subscriber.load_into(tensor, version=back)
        note("rolled_back", run=run, bits=workload.fingerprint(tensor.values()))


def visit(note, address, sidecars, pause):
    def delete():
        with (
            unstick.Client(address, **DEADLINES) as client,
            contextlib.suppress(unstick.NotFoundError),
        ):
            client.delete_run(run)
            note("deleted", run=run)
        return True

    for number, sidecar in enumerate(itertools.cycle(sidecars)):
        pause.take()
        run = f"visit-{number}"
        with contextlib.suppress(unstick.UnstickError):
            _use(note, run, sidecar)
        persist(delete)
