"""`doctor` says for whom an attached trainer is waiting."""

from concurrent.futures import ThreadPoolExecutor

import torch

import unstick
from support.sidecar import eventually


def test_under_max_ahead_and_in_wait_for_engines(sidecar):
    model, weights = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).bfloat16().state_dict()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def two_steps():
        for _ in range(2):
            model(torch.ones(8)).sum().backward()
            optimizer.step()

    def doctor():
        return " ".join(sidecar.cli("doctor").split())

    with (
        unstick.attach(model, optimizer, address=sidecar.address, max_ahead=1) as bridge,
        unstick.Client(sidecar.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        bridge.publish()
        waiting = pool.submit(bridge.wait_for_engines)
        eventually(lambda: " s for 1 of 1 engines to connect." in doctor())
        with unstick.Subscriber(sidecar.address, name="slow") as slow:
            slow.load_into(weights)
            assert (waiting.result(), client.notes()) == (1, [])

            training = pool.submit(two_steps)
            eventually(lambda: " s for slow rank 0, which holds version 1." in doctor())
            assert doctor().startswith("NOTE trainer_waiting in run 'default' seen At version 3,")
            slow.load_into(weights)
            training.result()
            assert (client.notes(), client.waited_for(3)) == ([], "slow rank 0")
