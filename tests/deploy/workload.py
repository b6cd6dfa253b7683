"""A trainer or an engine with no settings of its own. Its arguments are what it does, in order."""

import signal
import sys

import ml_dtypes
import numpy as np

import unstick
from support import contract

MASTERS = np.random.default_rng(0).normal(0, 0.02, (64, 64)).astype(np.float32)

for action in sys.argv[1:]:
    if action == "publish":
        with unstick.Publisher(transport="shared") as publisher:
            publisher.publish({"w": MASTERS}, 7)
        print("published", flush=True)
    elif action == "load":
        served = np.zeros(MASTERS.shape, ml_dtypes.bfloat16)
        with unstick.Subscriber(transport="shared") as subscriber:
            subscriber.load_into({"w": served})
        assert served.tobytes() == contract.stochastic(MASTERS, "w", tick=7).tobytes()
        print("loaded the contract's bits", flush=True)
    elif action == "stay":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        print("staying", flush=True)
        signal.pause()
    else:
        sys.exit(f"cannot {action}")
