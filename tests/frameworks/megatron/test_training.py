"""Megatron-Core's own GPT, schedules, distributed optimizer and checkpoints, on Gloo ranks."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

from support import training
from support.job import run_job
from support.sidecar import succeeds

_TOKENS = torch.arange(16).view(2, 8) * 5
# In one bucket, since Megatron 0.16 spoils the masters in a reshardable checkpoint of several.
_OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}

_FROZEN = {"frozen": "linear_qkv|embedding"}

# A family, how two ranks share it, and the world size and layout that resume it. Megatron's
# checkpoints cannot go from expert parallelism to none.
_LAYOUTS = {
    "data": ("llama", {}, 1, {}),
    "data with overlap": ("qwen3_moe", {"ddp": _OVERLAP}, 1, {}),
    "tensor": ("qwen2", {"tp": 2}, 1, {}),
    "tensor within a query group": ("mistral", {"tp": 2}, 1, {}),
    "tensor in experts": ("qwen2_moe", {"tp": 2, "etp": 2}, 1, {}),
    "tensor and experts": ("deepseek_v3", {"tp": 2, "ep": 2}, 4, {"tp": 2, "ep": 2}),
    "pipeline with a tie": ("llama", {"pp": 2}, 4, {"pp": 2}),
    "interleaved pipeline": ("mixtral", {"pp": 2, "vpp": 2}, 1, {}),
    "experts": ("glm4_moe", {"ep": 2}, 4, {"pp": 2, "ep": 2}),
    "frozen parameters": ("qwen3", _FROZEN, 1, _FROZEN),
}


class Run:
    """A trainer that is attached, and checked at each step."""

    def __init__(self, address, family, layout=(), *, load=None, options=(), **more):
        from support import megatron_gpt, megatron_weights
        from unstick.integrations import megatron

        self.weights = megatron_weights
        self.trainer = trainer = megatron_gpt.Trainer(family, **dict(layout) | more)
        self.witness = megatron_weights.Witness(trainer)
        if load is not None:
            trainer.load(load)
        options = {"pretrained": trainer.pretrained, "seed": 5} | dict(options)
        self.bridge = megatron.attach(trainer.chunks, trainer.optimizer, address=address, **options)

    def served(self):
        assert self.bridge.forward_version.step == self.bridge.step
        return self.weights.assert_serves_its_masters(self.trainer, self.bridge)

    def train(self, steps):
        """Returns what was served before the first step, and after each."""
        self.bridge.wait_for_engines(0)
        history = [self.served()]
        for _ in range(steps):
            assert self.trainer.train(self.bridge.step)
            training.assert_same(self.witness.saw(), history[-1])
            history.append(self.served())
        return history

    def logits(self):
        return self.trainer.logits(_TOKENS)


def assert_transformers_computes(logits, folder):
    """In this process, which has neither Megatron nor the stand-ins."""
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values()), notes
    with torch.no_grad():
        theirs = model(_TOKENS).logits
    errors = (torch.tensor(logits) - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    # Megatron computes in bf16, which may send a few tokens to other experts.
    assert errors.quantile(0.75) < 0.04, errors


def train_and_save(address, folder, family, layout):
    run = Run(address, family, layout)
    history = run.train(2)
    # Rounding to nearest would not have passed.
    masters = run.weights.masters_of(run.trainer)
    name = "model.layers.2.self_attn.o_proj.weight"
    assert not training.same(masters[name].bfloat16(), history[-1][name])
    logits = run.logits()
    training.assert_same(run.witness.saw(), history[-1])
    run.trainer.save(folder / "checkpoint")
    training.on_first_rank(lambda: torch.save(masters, folder / "masters"))
    run.bridge.save_pretrained(folder / "served")
    run.bridge.close()
    return None if logits is None else logits.tolist()


def resume(address, folder, family, layout, before_attach):
    checkpoint = folder / "checkpoint"
    run = Run(address, family, layout, seed=1, load=checkpoint if before_attach else None)
    if not before_attach:
        run.trainer.load(checkpoint)
    training.assert_same(run.weights.masters_of(run.trainer), torch.load(folder / "masters"))
    expected = run.weights.weights_in(folder / "served")
    run.logits()
    training.assert_same(run.witness.saw(), expected)
    training.assert_same(run.train(1)[0], expected)
    run.bridge.close()


@pytest.mark.parametrize("name", _LAYOUTS)
def test_forward_pull_round_and_transformers_agree_also_after_a_resume(sidecar, tmp_path, name):
    family, layout, size, later = _LAYOUTS[name]
    *_, logits = run_job(2, train_and_save, sidecar.address, tmp_path, family, layout)
    succeeds("pull", tmp_path / "pulled", "--address", sidecar.address)
    assert_transformers_computes(logits, tmp_path / "pulled")
    before_attach = list(_LAYOUTS).index(name) % 2
    run_job(size, resume, sidecar.address, tmp_path, family, later, before_attach)
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3]


def in_fp8(address):
    run = Run(address, "qwen2", {"tp": 2}, options={"format": "fp8"})
    run.trainer.train(0)
    run.witness.forget()
    run.logits()
    served = run.weights.pulled(run.bridge)
    assert served["model.layers.0.self_attn.k_proj.weight"].dtype == torch.float8_e4m3fn
    training.assert_same(run.witness.saw(), training.values_of(served))
    run.bridge.close()


def test_in_fp8_it_computes_with_the_served_values(sidecar):
    run_job(2, in_fp8, sidecar.address)


def go_back(address, file, layout):
    """With Megatron's older checkpoints, which are loaded in several calls."""
    run = Run(address, "qwen3_moe", layout, options={"publish_every": 2})
    optimizer, file = run.trainer.optimizer, f"{file}-{dist.get_rank()}"
    for key in range(4):
        run.trainer.train(key)
        if key == 1:
            expected, state = run.served(), copy.deepcopy(optimizer.state_dict())
            optimizer.save_parameter_state(file)
    optimizer.load_state_dict(state)
    run.logits()
    run.witness.forget()
    optimizer.load_parameter_state(file)
    run.trainer.train("again")
    training.assert_same(run.witness.saw(), expected)
    run.train(1)


@pytest.mark.parametrize("layout", [{"ddp": _OVERLAP | {"bucket_size": 5000}}, {"pp": 2}], ids=str)
def test_masters_that_are_loaded_in_the_middle_of_a_run(sidecar, tmp_path, layout):
    run_job(2, go_back, sidecar.address, tmp_path / "masters", layout)
    # The first step, and the one after a load, are published although they are not due.
    assert training.published_steps(sidecar.address) == [1, 2, 4, 3, 4]


def skip_a_step(address, dtype, mode):
    scaled = {"initial_loss_scale": 4.0} if dtype == torch.float16 else {"loss_scale": 4.0}
    run = Run(address, "glm4_moe", ep=2, dtype=dtype, optimizer=scaled, options={"mode": mode})
    before = run.train(1)[-1]
    assert not run.trainer.train("overflow", scale=torch.inf)
    training.assert_same(run.witness.saw(), before)
    # Megatron has moved the routers' biases all the same.
    assert (run.bridge.step, run.bridge.forward_version) == (1, None)
    after = run.train(1)[0]
    changed = {
        name.split(".")[-1] for name in after if not training.same(after[name], before[name])
    }
    assert changed == {"e_score_correction_bias"}


@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.bfloat16, "stochastic"), (torch.float16, "fp16")]
)
def test_a_skipped_step_is_not_counted(sidecar, dtype, mode):
    run_job(2, skip_a_step, sidecar.address, dtype, mode)
    assert training.published_steps(sidecar.address) == [0, 1, 1, 2]


def change_things_behind_its_back(address):
    import unstick

    run = Run(address, "qwen3")
    trainer, served = run.trainer, run.train(1)[-1]

    trainer.parts[0]._copy_main_params_to_model_params()
    trainer.chunks[0].start_param_sync()
    run.logits()
    training.assert_same(run.witness.saw(), served)

    # Offloading gives the masters other memory, and clearing Adam does not turn the step back.
    for part in trainer.parts:
        for master in part.get_parameters():
            master.data = master.data.clone()
        part.optimizer.state.clear()
        for group in part.optimizer.param_groups:
            group.pop("step", None)
    run.train(1)
    assert run.bridge.step == 2

    for master in trainer.parts[0].get_parameters():
        master.mul_(1.5)
    run.bridge.publish()
    served = run.train(1)[-1]

    state = trainer.chunks[0].state_dict()
    trainer.chunks[0].load_state_dict({k: v if v is None else -v for k, v in state.items()})
    with pytest.raises(unstick.RefusedError, match=r"without its master.*reload_model_params"):
        run.logits()
    trainer.optimizer.reload_model_params()
    training.assert_same(run.train(1)[0], {name: -tensor for name, tensor in served.items()})


def test_what_else_changes_the_model_or_the_masters(sidecar):
    run_job(2, change_things_behind_its_back, sidecar.address)


def attributes_of(trainer):
    (chunk,) = trainer.chunks
    groups = chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    owners = [trainer.optimizer, *trainer.parts, chunk, *groups]
    methods = [{name for name, value in vars(one).items() if callable(value)} for one in owners]
    return methods, len(trainer.models[0]._forward_pre_hooks)


def close_and_go_on(address, folder):
    from unittest import mock

    from megatron.core import optimizer
    from megatron.core.distributed import param_and_grad_buffer as buffers

    from support import megatron_gpt, megatron_weights
    from unstick.integrations import megatron

    optimizer.USING_PYTORCH_OPTIMIZER = True  # As where Transformer Engine is not installed.
    trainer = megatron_gpt.Trainer("qwen3_moe", ep=2)
    trainer.train(0)
    before = attributes_of(trainer)
    trainer.config.hf_model_id = str(folder)
    with megatron.attach(trainer.chunks[0], trainer.optimizer, address=address) as bridge:
        bridge.publish()
        with mock.patch.object(buffers, "dist_all_gather_func", wraps=buffers.dist_all_gather_func):
            trainer.train(1)
            # One for the experts and one for the rest.
            assert buffers.dist_all_gather_func.call_count == 2
    assert attributes_of(trainer) == before

    trainer.train(2)
    witness, masters = megatron_weights.Witness(trainer), megatron_weights.masters_of(trainer)
    trainer.train(3)
    training.assert_same(witness.saw(), {name: m.bfloat16() for name, m in masters.items()})
    with megatron.attach(trainer.chunks, trainer.optimizer, address=address) as bridge:
        bridge.publish()


def save_config(folder):
    from support import megatron_gpt

    megatron_gpt.config_of("qwen3_moe").save_pretrained(folder)
    Path(folder, "generation_config.json").write_text('{"temperature": 0.6}')
    Path(folder, "tokenizer.json").write_text("{}")


def test_close_leaves_megatron_as_it_was_and_the_folder_comes_along(sidecar, tmp_path):
    run_job(None, save_config, tmp_path / "model")
    run_job(2, close_and_go_on, sidecar.address, tmp_path / "model")
    assert training.published_steps(sidecar.address) == [1, 2, 4]
    succeeds("pull", out := tmp_path / "out", "--address", sidecar.address)
    assert (out / "tokenizer.json").exists()
    assert json.loads((out / "generation_config.json").read_text()) == {"temperature": 0.6}
