"""What attach cannot serve is refused before training starts, and the model is left as it was."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import unstick
from support import toy, training
from support.job import run_job


def refused(reason, model, optimizer=None, **options):
    classes = [type(module) for module in model.modules()]
    with pytest.raises(unstick.RefusedError, match=reason):
        unstick.attach(model, optimizer or training.adam(model), **options)
    assert [type(module) for module in model.modules()] == classes


def on_meta():
    with torch.device("meta"):
        return nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (on_meta, "weight has no values yet"),
        (lambda: nn.LazyLinear(2), "weight has no values yet"),
        (lambda: nn.Linear(2, 2).half(), "weight is torch.float16"),
        (lambda: nn.DataParallel(nn.Linear(2, 2)), "DataParallel is not supported"),
        (lambda: nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last), "not contiguous"),
    ],
)
def test_models(make, reason):
    refused(reason, make())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"publish_every": 0}, "publish_every must be a whole number, 1 or more"),
        ({"max_ahead": -1}, "max_ahead must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"mode": "up"}, "mode must be one of"),
        ({"mode": "held", "redraw_every": 2}, "redraw_every is for the stochastic mode"),
        ({"keep": "*.gain"}, "keep must be a list"),
        ({"keep": ["*"]}, "nothing to round"),
        ({"timeout": "long"}, "timeout must be"),
        ({"publish_evry": 2}, "there is no option 'publish_evry'"),
        ({"address": "nowhere"}, "is not an address"),
        ({"address": "unix:s", "listen": "127.0.0.1:0"}, "listen= is for sidecars that attach"),
    ],
)
def test_options(options, reason):
    refused(reason, toy.Toy(), **options)


def test_optimizers():
    model = toy.Toy()
    refused("holds 11 parameters that are not the model's", model, training.adam(toy.Toy()))
    refused("no optimizer holds embed.weight", model, training.adam(model.blocks))
    refused("expected a torch.optim.Optimizer, not a str", model, "adam")


def test_attaching_twice(sidecar):
    model = toy.Toy()
    with unstick.attach(model, training.adam(model), address=sidecar.address):
        refused("attached already", model.blocks[0])


def test_an_old_pytorch():
    with mock.patch.object(torch, "__version__", "2.5.1"):
        refused("cannot serve PyTorch 2.5.1", toy.Toy())


def sharded_models():
    refused("nothing to round", toy.fsdp2(toy.Toy(), mp_policy=MixedPrecisionPolicy()))
    refused("nothing to round", toy.fsdp1(toy.Toy(), mixed_precision=None))
    half = MixedPrecisionPolicy(torch.float16)
    refused("from torch.float32 to torch.float16", toy.fsdp2(toy.Toy(), mp_policy=half))

    model = toy.Toy()
    early = training.adam(model)
    refused("Make it after wrapping", toy.fsdp2(model), early)

    model = toy.Toy()
    parallelize_module(model.blocks[0], init_device_mesh("cpu", (2,)), {"up": ColwiseParallel()})
    refused("blocks.0.up.weight is a DTensor outside FSDP2", model)

    refused("a part of a model that FSDP wraps", toy.fsdp1(toy.Toy()).module)

    model = toy.Toy() if training.rank() == 0 else toy.Toy().half()
    refused("is torch.float16", model)


def test_sharded_models_on_every_rank():
    run_job(2, sharded_models)


def other_releases():
    model = toy.fsdp2(toy.Toy())
    with mock.patch.object(FSDPParam, "reset_sharded_param"):
        del FSDPParam.reset_sharded_param
        refused("its FSDPParam has no reset_sharded_param", model)
        FSDPParam.reset_sharded_param = None

    # Releases with the same names, which take the weights from somewhere else.
    def from_masters(params):
        return [[p.sharded_param.to_local().detach().flatten().bfloat16()] for p in params]

    model = nn.Linear(4, 4)
    toy.fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=toy.BF16)
    inputs = "torch.distributed.fsdp._fully_shard._fsdp_collectives._get_param_all_gather_inputs"
    with mock.patch(inputs, from_masters):
        refused("its FSDP2 gathers other weights", model)

    cast = FlatParamHandle._use_low_precision_shard
    with mock.patch.object(FlatParamHandle, "pre_unshard", cast):
        refused("its FSDP1 casts other weights", toy.fsdp1(toy.Toy()))


def test_a_pytorch_whose_fsdp_works_differently():
    run_job(2, other_releases)


def test_bf16_parameters_pass_through_with_a_warning_at_the_peak_rate(sidecar):
    model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    with torch.no_grad():
        model.weight[:32], model.weight[32:] = 0.02, 1e-5
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    with pytest.warns(unstick.UnstickWarning, match=r"no fp32 masters.* 1e-06, .* about 50%"):
        bridge = unstick.attach(model, optimizer, address=sidecar.address)
    with bridge, pytest.warns(unstick.UnstickWarning, match="float32"):
        bridge.publish()
    training.assert_same(training.served(sidecar.address), model.state_dict())


def test_a_keep_pattern_that_matches_nothing_earns_a_warning(sidecar):
    model = toy.Toy()
    with pytest.warns(unstick.UnstickWarning, match="'gate' matches no tensor"):
        unstick.attach(model, training.adam(model), address=sidecar.address, keep=["gate"]).close()


def test_importing_the_package_does_not_import_pytorch():
    code = "import sys; from unstick import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
