"""A figure that is all noise says so."""

import re

import numpy as np

import unstick
from support.weights import masters


def test_until_the_masters_have_moved_enough(sidecar):
    start, direction = masters(20_000), np.sign(masters(20_000, seed=1))
    with unstick.Publisher(sidecar.address) as publisher:
        publisher.publish({"w": start}, 0)
        publisher.publish({"w": start + np.float32(1e-6) * direction}, 1)
        text = sidecar.cli("stats")
        assert re.search(r"update_delivered +noise +± [\d.]+ +too little movement to tell\n", text)
        assert " noise ± " in sidecar.cli("stats", "--layers")
        assert "too early to tell" in sidecar.cli("doctor")
        assert sidecar.json("stats")["model"]["update_delivered"] is not None

        publisher.publish({"w": start + np.float32(1e-4) * direction}, 2)
    assert re.search(r"update_delivered +(0\.9|1\.0)\d\d ", sidecar.cli("stats"))
    assert "compared with version 1" in sidecar.cli("doctor")
