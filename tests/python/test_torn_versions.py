"""Masters that are written to while they are published."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unstick
from support.weights import masters


@pytest.mark.parametrize("held", ["plain", "as a shard", "prepared", "in place"])
def test_a_write_that_pytorch_counts_refuses_the_step_on_all_ranks(sidecar, held):
    with torch.inference_mode():
        uncounted = torch.full((9,), 0.3)
    tensors = {"a": masters(9), "b": uncounted, "w": torch.full((5000,), 0.3)}
    if held == "in place":
        tensors = unstick.shared_copy({"w": tensors["w"]})
    given = dict(tensors)
    if held == "as a shard":
        given["w"] = unstick.Shard(tensors["w"], (5000,), start=0)
    given = unstick.Prepared(given) if held == "prepared" else given

    with (
        ThreadPoolExecutor(1) as pool,
        unstick.Publisher(sidecar.address, rank=0, world_size=2) as first,
        unstick.Publisher(sidecar.address, rank=1, world_size=2) as second,
    ):
        torn = pool.submit(first.publish, given, 1)
        sidecar.wait_for_step([1])
        tensors["w"][:10] += 1
        with pytest.raises(unstick.RefusedError, match=r"rank 0: tensor 'w'.* was written to"):
            second.publish({"x": masters(9)}, 1)
        assert isinstance(torn.exception(), unstick.RefusedError)

        whole = pool.submit(first.publish, given, 1)
        assert second.publish({"x": masters(9)}, 1) == whole.result() == 1
