"""What the coordinator refuses of an adapter run before it asks any worker."""

import json
from pathlib import Path

import pytest

import unstick
from support import weights
from support.sidecar import eventually

A = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
LORA = {"max_lora_rank": 8, "lora_dtype": "torch.bfloat16"}


def publish(sidecar, extra=None, **options):
    config = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | options).encode()
    tensors = {name: weights.masters(4, 4) for name in (A, extra or A.replace("_A", "_B"))}
    with unstick.Publisher(sidecar.address, files={"adapter_config.json": config}) as publisher:
        publisher.publish(tensors, 1)


def with_lora(engine, lora=LORA, updating=True):
    engine.routes["/server_info"] = lambda _: {
        "vllm_config": {"lora_config": lora, "weight_transfer_config": {"backend": "nccl"}},
        "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": updating},
    }
    return engine


FOLDER = {"folder": "/nowhere"}
# The run, the server, and how it is added.
REFUSALS = {
    "--enable-lora": ({}, {"lora": None}, {}),
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": ({}, {"updating": False}, {}),
    "rank 4, and it takes 1 at most": ({}, {"lora": LORA | {"max_lora_rank": 1}}, {}),
    "--dtype bfloat16": ({}, {"lora": LORA | {"lora_dtype": "torch.float16"}}, {}),
    "with use_dora": ({"use_dora": True}, {}, {}),
    "with modules_to_save": ({"modules_to_save": ["lm_head"]}, {}, FOLDER),
    "is 'IA3'": ({"peft_type": "IA3"}, {}, {}),
    "not tensor 'base_model.model.x.bias'": ({"extra": "base_model.model.x.bias"}, {}, {}),
    "an adapter of experts": ({"extra": A.replace("mlp", "mlp.experts.0")}, {}, {}),
    "NCCL route cannot carry": ({}, {}, {"route": "nccl"}),
    "takes no --rename": ({}, {}, {"rename": {"x": "y"}}),
    "not the adapter's .*lora_A": ({}, {}, {"skip": ["lora_A"]}),
    "leave out --reload-path": ({}, {}, FOLDER | {"reload_path": "/reload"}),
    "without --lora-target-modules": ({}, {"lora": LORA | {"target_modules": ["x"]}}, FOLDER),
    "ignore tensor .*visual": ({"extra": A.replace("layers", "visual.layers")}, {}, FOLDER),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_it_is_refused_by_name(sidecar, client, toy, refusal):
    of_run, of_server, of_adding = REFUSALS[refusal]
    publish(sidecar, **of_run)
    with pytest.raises(unstick.RefusedError, match=refusal):
        client.add_engine(with_lora(toy(), **of_server).url, **of_adding)
    assert not client.engines()


def test_an_engine_that_came_first_fails_and_is_not_paused(sidecar, client, toy):
    client.add_engine((engine := toy()).url)
    publish(sidecar)
    assert "--enable-lora" in eventually(lambda: client.engines()[0].error)
    assert not {"/sleep", "/pause", "/update_weight_version"} & set(engine.calls)


def test_a_whole_model_is_not_put_beneath_the_runs_old_adapter(sidecar, client, toy):
    engine = with_lora(toy())
    models = [{"owned_by": "vllm"}, {"id": "default", "parent": "base", "root": "unstick:default"}]
    engine.routes["/v1/models"] = lambda _: {"data": models}
    client.add_engine(engine.url)
    weights.publish(sidecar, {"a": weights.masters(64, 64), "b": weights.masters(7)})
    assert "would get its old adapter" in eventually(lambda: client.engines()[0].error)
    models[1]["root"] = "/the/users/own"
    client.wait_for_engines()


def test_any_other_server_gets_a_folder_that_peft_loads(sidecar, client, toy, tmp_path):
    engine, found = toy(), []
    engine.routes = {"/reload": lambda body: found.extend(Path(body["model_path"]).iterdir())}
    publish(sidecar, use_dora=True)
    client.add_engine(engine.url, folder=tmp_path, reload_path="/reload")
    assert client.wait_for_engines()[0].verification == "unverified"
    assert {"adapter_config.json", "adapter_model.safetensors"} < {file.name for file in found}
