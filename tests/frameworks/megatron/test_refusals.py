"""What the Megatron integration refuses, on every rank and before anything is published."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import unstick
from support import training
from support.job import run_job

_OF_OPTIMIZER = [
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "overlap_param_gather_with_optimizer_step",
]
_OF_DDP = ["use_megatron_fsdp", "fp8_param_gather", "reuse_grad_buf_for_mxfp8_param_ag"]
_OF_MODEL = ["fp8", "fp4", "qk_clip", "layernorm_zero_centered_gamma", "rotary_interleaved"]


def refuse(address, folder):
    from support.megatron_gpt import Trainer, config_of
    from unstick.integrations import megatron

    def attach(trainer, **changes):
        given = {"model": trainer.chunks, "pretrained": trainer.pretrained} | changes
        return megatron.attach(optimizer=trainer.optimizer, address=address, **given)

    def refused(why, trainer, **changes):
        with pytest.raises(unstick.RefusedError, match=why):
            attach(trainer, **changes)

    trainer = Trainer("qwen3", pp=2, vpp=2)
    configs = trainer.optimizer.config, trainer.chunks[0].ddp_config, trainer.config
    # Most of these cannot be built without a GPU, so they are set afterwards.
    for config, names in zip(configs, (_OF_OPTIMIZER, _OF_DDP, _OF_MODEL), strict=True):
        for name in names:
            assert name in {field.name for field in dataclasses.fields(config)}
            with mock.patch.object(config, name, True):
                refused(f"Megatron's {name} .*: turn it off", trainer)

    refused("give attach its folder, hub id or config", trainer, pretrained=None)
    refused("cannot read the config of", trainer, pretrained=folder)
    refused("expected Megatron's DistributedDataParallel", trainer, model=trainer.models)
    refused("chunks that the optimizer was made for", trainer, model=trainer.chunks[0])
    refused("keep matches it", trainer, keep=["*norm*"])
    refused("the mode is fp16", trainer, mode="fp16")
    refused("lora are not for Megatron", trainer, lora="merged")
    for why, changes in {
        "num_key_value_heads is 2 for transformers, but 4": {"num_key_value_heads": 2},
        "num_attention_heads is 16": {"num_attention_heads": 16, "head_dim": 4},
        "tie_word_embeddings is True": {"tie_word_embeddings": True},
        r"no rank has the transformers model's model\.layers\.4": {"num_hidden_layers": 5},
        r"decoder\.layers\.0\.input_layernorm\.weight has no known": {"num_hidden_layers": 3},
        r"linear_fc1\.weight is \[96, 32\]": {"intermediate_size": 64},
    }.items():
        refused(why, trainer, pretrained=config_of("qwen3", **changes))
    with mock.patch.object(trainer.pretrained, "model_type", "gemma2"):
        refused("but not gemma2", trainer)

    with attach(trainer):
        refused("already attached", trainer)

    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 1:
            extra = {"extra": torch.ones(1)}
            stack.enter_context(mock.patch.dict(trainer.models[1].decoder._buffers, extra))
        refused(r"Megatron's decoder\.extra has no known place", trainer)

    next(trainer.chunks[0].parameters()).data.add_(1)
    refused("loaded without its master", trainer)

    plain = {"use_distributed_optimizer": False}
    refused("set use_distributed_optimizer", Trainer("llama", ddp=plain, optimizer=plain))
    frozen = Trainer("qwen3", pp=2, frozen=r"embedding|layers\.[01]\.")
    refused("this rank trains no bf16 or fp16 parameter", frozen)


def test_refusals_name_the_cause(sidecar, tmp_path):
    run_job(2, refuse, sidecar.address, tmp_path)
    with contextlib.suppress(unstick.NotFoundError):
        assert training.published_steps(sidecar.address) == []


def drift_apart(address):
    from support.megatron_gpt import Trainer
    from unstick.integrations import megatron

    trainer = Trainer("llama", pp=2)
    megatron.attach(
        trainer.chunks, trainer.optimizer, pretrained=trainer.pretrained, address=address
    )
    trainer.train(0)
    trainer.models[0].shared_embedding_or_output_weight().main_param[0] += dist.get_rank()
    with pytest.raises(unstick.RefusedError, match=r"embed_tokens"):
        trainer.train(1)


def test_tied_weights_that_differ_between_stages_are_not_published(sidecar):
    run_job(2, drift_apart, sidecar.address)
    assert training.published_steps(sidecar.address) == [1]
