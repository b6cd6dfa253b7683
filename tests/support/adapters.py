"""An adapter run for the model in a folder, made without PEFT, which engines do not have."""

import contextlib
import json

import torch
from safetensors.torch import load_file

import unstick
from support.sidecar import eventually

NAME = "tuned"
LINEAR = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


def base_record(tensors, **more):
    described = {
        name: {
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "digest": f"{unstick.digest(tensor):032x}",
        }
        for name, tensor in tensors.items()
    }
    return json.dumps({"format": 1, "tensors": described, **more}).encode()


def factors(base, step, targets=LINEAR, r=4):
    """Random fp32 matrices, which depend only on the step."""
    random, found = torch.Generator().manual_seed(step), {}
    for name, weight in sorted(base.items()):
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] not in targets:
            continue
        rows, columns = weight.shape
        shapes = {"lora_A.weight": (r, columns), "lora_B.weight": (rows, r)}
        if "embed" in module:
            shapes = {"lora_embedding_A": (r, rows), "lora_embedding_B": (columns, r)}
        for kind, shape in shapes.items():
            found[f"base_model.model.{module}.{kind}"] = torch.randn(shape, generator=random) * 0.05
    return found


class AdapterRun(contextlib.ExitStack):
    """`options` are PEFT's. Its scaling is no power of two, so that an engine's products round."""

    def __init__(self, sidecar, model, *, name=NAME, record=base_record, targets=LINEAR, **options):
        super().__init__()
        self.sidecar, self.name, self._targets = sidecar, name, targets
        self._base = load_file(model / "model.safetensors")
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": list(targets)}
        self._config = config | options
        files = {"adapter_config.json": json.dumps(self._config).encode()}
        if record is not None:
            files["unstick_base.json"] = record(self._base)
        self.client = self.enter_context(unstick.Client(sidecar.address, run=name, timeout=60))
        self._publisher = self.enter_context(
            unstick.Publisher(sidecar.address, run=name, files=files)
        )

    def add(self, server, **options):
        return self.client.add_engine(server.url, name="engine", **options)

    def masters(self, step):
        return factors(self._base, step, self._targets, self._config["r"])

    def publish(self, step, **more):
        return self._publisher.publish(self.masters(step) | more, step)

    def deliver(self, step):
        version = self.publish(step)
        (status,) = self.client.wait_for_engines(version, timeout=60)
        assert (status.state, status.serving) == ("serving", version)
        return status

    def until(self, condition):
        """The engine's status, once it meets the condition."""
        return eventually(lambda: next(filter(condition, self.client.engines()), None))

    def pull(self, folder):
        self.sidecar.cli("pull", folder, "--run", self.name)
        return folder


def with_one_bit_flipped(name):
    """For `record`: in the last element, which is the last rank's."""

    def record(base):
        changed = base[name].clone()
        changed.view(torch.int16).view(-1)[-1] ^= 1
        return base_record(base | {name: changed})

    return record
