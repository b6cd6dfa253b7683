"""An fp16 run is read back only from an engine that can hold it."""

import pytest
import torch

import unstick
from support import toy_engine


@pytest.mark.parametrize(("dtype", "counts"), [(torch.float16, (9, 0)), (torch.bfloat16, (0, 9))])
def test_a_bf16_engine_has_only_received_an_fp16_run(sidecar, start, dtype, counts):
    rank, masters = start(), toy_engine.masters(1)
    rank.engine.model.to(dtype)
    with unstick.Publisher(sidecar.address, mode="fp16") as publisher:
        report = rank.order("load", publisher.publish(masters, 1))
    assert (report["read_back"], len(report["received"])) == counts
    assert rank.engine.holds({name: weights.half().to(dtype) for name, weights in masters.items()})
