"""What else a DeepSpeed run may do, and what is refused. The ranks start once for all of it."""

import os
from unittest import mock

import accelerate
import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import unstick
from support import deepspeed_ranks as ds
from support import training
from support.job import run_job
from unstick.integrations.deepspeed import attach


def assert_in_step(engine, witness, bridge, step, *flags):
    expected = ds.rounded(engine, step, *flags)
    witness.seen.clear()
    with torch.no_grad():
        engine(**ds.batch())
    witness.assert_saw(expected)
    assert bridge.step == bridge.forward_version.step == step
    training.assert_same(training.served(bridge.address, bridge.run), expected)
    dist.barrier()


def through_accelerate(options, folder):
    config = ds.configuration("3", gradient_accumulation_steps=1)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        engine, optimizer = accelerator.prepare(model := ds.build(), ds.adam(model))
    witness = ds.Witness(model)
    with attach(engine, **options) as bridge:
        for step in (1, 2, 3):
            accelerator.backward(engine(**ds.batch()).loss)
            optimizer.step()
            assert_in_step(engine, witness, bridge, step)
            if step == 2:
                accelerator.save_state(folder)
        accelerator.load_state(folder)
        bridge.wait_for_engines(0)
        assert_in_step(engine, witness, bridge, 2)
    assert training.published_steps(**options) == [0, 1, 2, 3, 2]
    assert (folder / "pytorch_model/unstick-rounding.json").exists()


def fp16_with_a_skipped_step(options, _):
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is only slow on most CPUs.
    for setup in ("2", "3"):
        options = options | {"run": f"fp16-{setup}"}
        engine = ds.start(setup, bf16={}, fp16={"enabled": True, "initial_scale_power": 4})
        with pytest.raises(unstick.RefusedError, match='give mode="fp16"'):
            attach(engine, **options)
        witness = ds.Witness(engine.module)
        with attach(engine, mode="fp16", **options) as bridge:
            for loss_times, step in [(1, 1), (1e30, 1), (1, 2)]:
                ds.train(engine, loss_times)
                assert_in_step(engine, witness, bridge, step, "--mode", "fp16")
        assert (engine.global_steps, engine.skipped_steps) == (3, 1)
        assert training.published_steps(**options) == [0, 1, 2]


def stage_0_with_a_fused_optimizer(options, _):
    # DeepSpeed's own FusedAdam would have to be compiled.
    with mock.patch.object(deepspeed.runtime.engine, "FusedAdam", torch.optim.AdamW):
        engine = ds.start("0")
    assert type(engine.optimizer).__name__ == "FP16_Optimizer"
    witness = ds.Witness(engine.module)
    with attach(engine, **options) as bridge:
        ds.train(engine)
        assert_in_step(engine, witness, bridge, 1)


def parameters_in_another_order(options, folder):
    engine = ds.start("2", zero_optimization={"stage": 2, "round_robin_gradients": True})
    witness = ds.Witness(engine.module)
    with attach(engine, **options):
        ds.train(engine)
        engine.save_checkpoint(folder)
        # Under this setting DeepSpeed's safe_get_full_fp32_param mixes the parameters up.
        masters = get_fp32_state_dict_from_zero_checkpoint(folder)
        expected = ds.rounded(engine, 1, masters={n: one.clone() for n, one in masters.items()})
        witness.seen.clear()
        engine(**ds.batch())
        witness.assert_saw(expected)
        training.assert_same(training.served(**options), expected)


def unpublished_steps_and_one_gather_each(options, _):
    engine = ds.start("1")
    witness = ds.Witness(engine.module)
    with attach(engine, publish_every=None, **options) as bridge:
        ds.train(engine)
        gather = deepspeed.comm.all_gather_into_tensor
        with mock.patch.object(deepspeed.comm, "all_gather_into_tensor", wraps=gather) as gathers:
            ds.train(engine)
        assert gathers.call_count == len(engine.optimizer.bit16_groups)
        expected = ds.rounded(engine, 2)
        witness.seen.clear()
        if dist.get_rank() == 0:  # An evaluation on one rank.
            with torch.no_grad():
                engine.module(**ds.batch())
            witness.assert_saw(expected)
        assert bridge.version is None
        bridge.publish()
        assert_in_step(engine, witness, bridge, 2)


def a_buffer_that_is_replaced(options, _):
    engine = ds.start("3")
    witness, gate = ds.Witness(engine.module), engine.module.model.layers[1].mlp.gate
    with attach(engine, **options) as bridge:
        ds.train(engine)
        gate.e_score_correction_bias = gate.e_score_correction_bias + 0.1
        assert dist.get_rank() or bridge.forward_version is None
        bridge.wait_for_engines(0)
        assert_in_step(engine, witness, bridge, 1)
    assert training.published_steps(**options) == [0, 1, 1]


def weights_that_are_loaded_past_the_masters(options, folder):
    engine = ds.start("2")
    witness = ds.Witness(engine.module)
    other = {name: tensor + 0.25 for name, tensor in ds.build().state_dict().items()}
    with attach(engine, **options) as bridge:
        ds.train(engine)
        assert_in_step(engine, witness, bridge, 1)
        engine.module.load_state_dict(other)
        with torch.no_grad(), pytest.raises(unstick.RefusedError, match="changed outside"):
            engine(**ds.batch())
        engine.optimizer.refresh_fp32_params()
        bridge.publish()
        assert_in_step(engine, witness, bridge, 1)
        assert engine.module.lm_head.weight.mean() > 0.2
    engine.module.load_state_dict(ds.build().state_dict())
    with pytest.raises(unstick.RefusedError, match="not those of DeepSpeed's masters"):
        attach(engine, **options)
    engine = ds.start("0")
    with attach(engine, **options), pytest.raises(unstick.RefusedError, match="load_module_only"):
        engine.load_checkpoint(folder, load_optimizer_states=False)


def states_that_are_offloaded_between_steps(options, _):
    engine = ds.start("2")
    witness = ds.Witness(engine.module)
    with attach(engine, **options) as bridge:
        ds.train(engine)
        engine.offload_states(pin_memory=False)
        with pytest.raises(unstick.RefusedError, match="reload_states"):
            bridge.publish()
        engine.reload_states()
        ds.train(engine)
        assert_in_step(engine, witness, bridge, 2)


def a_model_that_is_in_shards_already_and_keeps_a_weight_in_fp32(options, _):
    config = ds.configuration("3")
    model = ds.build().bfloat16()
    deepspeed.zero.Init(model, config_dict_or_path=config)
    engine = deepspeed.initialize(model=model, optimizer=ds.adam(model), config=config)[0]
    witness = ds.Witness(model)
    with attach(engine, **options) as bridge:
        ds.train(engine)
        assert_in_step(engine, witness, bridge, 1)
        assert sum(entry.dtype == torch.float32 for entry in bridge.entries) == 2


def closing(options, _):
    engine = ds.start("2")
    with attach(engine, **options):
        with pytest.raises(unstick.RefusedError, match="attached already"):
            attach(engine, **options)
        ds.train(engine)
    ds.train(engine)
    assert training.published_steps(**options) == [0, 1]
    nearest = ds.masters_of(engine)["lm_head.weight"].bfloat16()
    assert training.same(engine.module.lm_head.weight.detach(), nearest)
    witness = ds.Witness(engine.module)
    with attach(engine, **options) as bridge:
        bridge.publish()
        assert_in_step(engine, witness, bridge, 2)


def refusals(options, _):
    def assert_refused(reason, engine, **more):
        with pytest.raises(unstick.RefusedError, match=reason):
            attach(engine, **options, **more)

    assert_refused("not a Glm4MoeForCausalLM", ds.build())
    assert_refused("keeps no 16-bit weights", ds.start("1", bf16={}))
    assert_refused("keep matches it", ds.start("1"), keep=["*.norm.weight"])
    bare = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    assert_refused("bf16_master_weights_and_grads leaves no fp32", ds.start("2", bf16=bare))
    assert_refused("DeepCompile", ds.start("1", compile={"deepcompile": True}))
    config = ds.configuration("3")
    assert_refused("no optimizer", deepspeed.initialize(model=ds.build(), config=config)[0])
    deepspeed.zero.Init(in_fp32 := ds.build(), config_dict_or_path=config)
    assert_refused("nothing to round", ds.start("3", in_fp32))
    adapted = peft.get_peft_model(ds.build(), peft.LoraConfig(target_modules=["q_proj"]))
    assert_refused("PEFT adapters", ds.start("2", adapted))


CASES = [
    fp16_with_a_skipped_step,
    stage_0_with_a_fused_optimizer,
    parameters_in_another_order,
    unpublished_steps_and_one_gather_each,
    a_buffer_that_is_replaced,
    weights_that_are_loaded_past_the_masters,
    states_that_are_offloaded_between_steps,
    a_model_that_is_in_shards_already_and_keeps_a_weight_in_fp32,
    closing,
    refusals,
    through_accelerate,
]


def each_case(address, folder):
    ds.join()
    for number, case in enumerate(CASES):
        case({"address": address, "run": f"case-{number}"}, folder / case.__name__)


def test_other_ways_to_run_and_what_is_refused(sidecar, tmp_path):
    run_job(2, each_case, sidecar.address, tmp_path)
