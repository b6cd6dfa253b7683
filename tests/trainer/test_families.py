"""Each family, from `attach` to the folder that a user ends up with."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import unstick
from support import training
from support.job import run_job
from support.sidecar import succeeds


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def shard(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def train_and_save(family, folder, address):
    from support import families

    kind, first = families.class_of(family), training.rank() == 0
    if first:
        families.save(family, folder / "start")
    training.barrier()
    model = kind.from_pretrained(folder / "start")
    if sharded := torch.distributed.is_initialized():
        shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with unstick.attach(model, optimizer, address=address, run=family, seed=5) as bridge:
        families.train(model, optimizer, family)
        with torch.no_grad():
            logits = model.eval()(**families.inputs(family)).logits
        answer = None if sharded else model.generate(**families.inputs(family), max_new_tokens=2)
        bridge.save_pretrained(folder / "saved", part_size="200KB")
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        masters = get_model_state_dict(model, options=options) if sharded else None
        if first:
            plain = kind.from_pretrained(folder / "start") if sharded else model
            plain.save_pretrained(folder / "masters", state_dict=masters)
        bridge.record_rounding(folder / "masters")
    if not first:
        return

    succeeds("pull", folder / "pulled", "--address", address, "--run", family)
    succeeds("round", folder / "masters", folder / "rounded")
    pulled, start = tensors_in(folder / "pulled"), tensors_in(folder / "start")
    assert {n: t.shape for n, t in pulled.items()} == {n: t.shape for n, t in start.items()}
    assert any(not torch.equal(t, start[n].to(t.dtype)) for n, t in pulled.items())
    assert len(list((folder / "saved").glob("*.safetensors"))) > 1
    for other in ("saved", "rounded"):
        training.assert_same(tensors_in(folder / other), pulled)
    assert (folder / "saved/tokenizer.json").read_bytes() == (
        folder / "start/tokenizer.json"
    ).read_bytes()
    for out in ("pulled", "saved"):
        loaded, report = kind.from_pretrained(folder / out, output_loading_info=True)
        assert not any(report.values()), report
        assert loaded.dtype == torch.bfloat16
        with torch.no_grad():
            assert torch.equal(loaded(**families.inputs(family)).logits, logits)
        assert sharded or torch.equal(
            loaded.generate(**families.inputs(family), max_new_tokens=2), answer
        )


NAMES = """llama qwen3 qwen3-moe qwen3-next mixtral deepseek-v3 glm-4.5 gpt-oss gemma-3 qwen2.5-vl
qwen3-vl-moe"""


@pytest.mark.parametrize("ranks", [None, 2], ids=["one process", "fsdp2"])
@pytest.mark.parametrize("family", NAMES.split())
def test_pull_save_and_round_give_the_trained_model(family, ranks, serve, tmp_path):
    run_job(ranks, train_and_save, family, tmp_path, serve().address)
