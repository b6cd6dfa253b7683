"""The sample that the GPU picks, against the CPU's."""

import pytest
import torch

import unstick


@pytest.mark.filterwarnings("ignore:no tensor is float32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_figures_against_the_cpu(device, serve, dtype):
    random = torch.Generator().manual_seed(0)
    first = torch.randn(1001, 3001, generator=random) * 0.02
    versions = [first, first + torch.randn(first.shape, generator=random) * 1e-4]
    found = []
    for where in ("cpu", device):
        address = serve("--chunk-size", "1MiB", on=where).address
        with unstick.Publisher(address) as trainer, unstick.Client(address) as client:
            for step, masters in enumerate(versions):
                trainer.publish({"w": masters.to(where, dtype)}, step)
            found.append({k: v for k, v in client.stats().items() if k.startswith("model/")})
    assert found[0] == found[1]
    assert found[0]["model/master_moved"] > 0.1
