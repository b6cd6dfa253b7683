"""How fast the job goes, which the harness sets so that the machine's time goes where it counts."""

import math
import mmap
import time

import numpy as np


def shared(*values):
    """Numbers that forked processes share."""
    array = np.frombuffer(mmap.mmap(-1, 8 * len(values)), np.float64)
    array[:] = values
    return array


class Pause:
    """The time that a trainer's step or a rollout takes."""

    def __init__(self):
        self._seconds = shared(0)

    def set(self, seconds):
        self._seconds[0] = seconds

    def take(self, at_most=math.inf):
        began = time.monotonic()
        while (left := began + min(self._seconds[0], at_most) - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
