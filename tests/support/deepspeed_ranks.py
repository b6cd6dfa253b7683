"""DeepSpeed engines on the ranks of a job, and the truth about their weights by other routes."""

import copy
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import accelerate
import deepspeed
import torch
import torch.distributed as dist
from accelerate import DistributedType
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import load_file

from support import families, training
from support.language_model import TIE
from support.sidecar import succeeds

# It has fused experts, which a checkpoint lays out otherwise, and a saved fp32 buffer.
FAMILY = "glm-4.5"
BUFFER = "model.layers.1.mlp.gate.e_score_correction_bias"
FROZEN = "model.layers.0.self_attn.q_proj.weight"

_OFFLOAD = {"device": "cpu", "pin_memory": False}
# Some parameters then stay gathered and some do not, and there are several flat buffers.
_STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 600, "sub_group_size": 100_000}
SETUPS = {
    "0": {"zero_optimization": {"stage": 0}},
    "1": {"zero_optimization": {"stage": 1}},
    "1-bf16-optimizer": {
        "zero_optimization": {"stage": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "2": {"zero_optimization": {"stage": 2}},
    "3": {"zero_optimization": _STAGE_3},
    "2-offload": {"zero_optimization": {"stage": 2, "offload_optimizer": _OFFLOAD}},
    "3-offload": {
        "zero_optimization": _STAGE_3 | {"offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD}
    },
}


def join():
    """DeepSpeed takes over the job's process group."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    # It would compile a quicker all-reduce for CPUs, which takes a minute.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    OpBuilder.jit_load = mock.Mock(side_effect=AssertionError("these tests compile nothing"))
    # Accelerate would take each rank of DeepSpeed on CPUs for the only one.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    deepspeed.init_distributed("gloo")


def configuration(setup, **changes):
    common = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "zero_force_ds_cpu_optimizer": False,
    }
    return copy.deepcopy(common | SETUPS[setup] | changes)


def build():
    # Stage 3 needs every rank to call the same modules, which a loop over experts would not.
    model = families.build(FAMILY, experts_implementation="batched_mm", tie_word_embeddings=True)
    model.get_parameter(FROZEN).requires_grad_(False)
    return model


def adam(model, kind=torch.optim.AdamW):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [[p for p in trained if (p.dim() == 1) == is_vector] for is_vector in (False, True)]
    return kind([{"params": group} for group in groups], lr=1e-3)


def start(setup, model=None, kind=torch.optim.AdamW, **changes):
    model = build() if model is None else model
    config = configuration(setup, **changes)
    return deepspeed.initialize(model=model, optimizer=adam(model, kind), config=config)[0]


def batch():
    tokens = families.inputs(FAMILY)["input_ids"].roll(dist.get_rank())
    return {"input_ids": tokens, "labels": tokens}


def train(engine, loss_times=1.0):
    """One optimizer step."""
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(**batch()).loss * loss_times)
        engine.step()


def masters_of(engine):
    """Whole, through DeepSpeed's own functions. What has no master is as the model has it."""
    stage_0 = {}
    if not engine.zero_optimization():
        held = (p for group in engine.basic_optimizer.param_groups for p in group["params"])
        flat = torch.cat([p.detach().flatten() for p in held])
        trained = [p for group in engine.optimizer.fp16_groups for p in group]
        stage_0 = dict(zip(trained, flat.split([p.numel() for p in trained]), strict=True))
    masters = {BUFFER: engine.module.get_buffer(BUFFER).clone()}
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters(parameter):
                masters[name] = parameter.detach().float()
        elif stage_0:
            masters[name] = stage_0[parameter].view(parameter.shape).clone()
        else:
            masters[name] = safe_get_full_fp32_param(parameter).detach().clone()
    return masters


def rounded(engine, step, *flags, masters=None):
    """Stage 3 keeps the router in fp32, as the model asks, unless it offloads parameters."""
    kept = [name for name, p in engine.module.named_parameters() if p.dtype == torch.float32]
    masters = masters or masters_of(engine)
    return training.rounded(masters, step, *flags, ties=[TIE], keep=[BUFFER, *kept])


class Witness:
    """Notes each module's own weights whenever it is called, after DeepSpeed has gathered them."""

    def __init__(self, model):
        self.seen = []
        for path, module in model.named_modules():
            module.register_forward_pre_hook(self._hook(path))

    def _hook(self, path):
        def note(module, _):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    self.seen.append((f"{path}.{name}", tensor.detach().clone()))

        return note

    def assert_saw(self, expected):
        seen, self.seen = self.seen, []
        assert {name for name, _ in seen} == expected.keys()
        wrong = {name for name, weight in seen if not training.same(weight, expected[name])}
        assert not wrong, f"the model computed with other bits in {sorted(wrong)}"


def assert_rounds_to_what_is_served(masters, record, address, run):
    """`unstick round` of them as a Hugging Face checkpoint, with the record and no flags."""
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), build()
        model.load_state_dict(masters)
        model.save_pretrained(folder / "masters")
        shutil.copy(record / "unstick-rounding.json", folder / "masters")
        succeeds("round", folder / "masters", folder / "rounded")
        succeeds("pull", folder / "pulled", "--address", address, "--run", run)
        made, pulled = (
            load_file(folder / one / "model.safetensors") for one in ("rounded", "pulled")
        )
        assert (folder / "pulled/config.json").exists()
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in pulled
    training.assert_same(made, pulled)
