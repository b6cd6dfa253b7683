"""An fp16 run crossing between sidecars."""

import numpy as np

import unstick
from support.cluster import MODEL, together
from support.gpu import place, read
from support.weights import same


def test_an_engine_on_a_third_sidecar_gets_the_cast(cluster):
    far = [cluster.add(name) for name in ("t0", "t1", "e")][-1]
    together(cluster.trainers("t0", "t1", mode="fp16"), "publish", 1)
    served = {name: place(np.zeros(w.shape, np.float16), far.gpu) for name, w in MODEL.items()}
    with unstick.Subscriber(far.address) as engine:
        engine.load_into(served)
    for name, weights in MODEL.items():
        assert same(read(served[name]), weights.astype(np.float16)), name
