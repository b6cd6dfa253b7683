"""What the tensors of a PEFT model are called once it is served."""

import re

PREFIX = "base_model.model."

_OF_AN_ADAPTER = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|modules_to_save)\.([^.]+)")
_WRAPPED = re.compile(r"\.(?:base_layer|original_module)(?=\.)")


def adapter_of(name: str) -> str | None:
    return match[2] if (match := _OF_AN_ADAPTER.search(name)) else None


def in_adapter(name: str) -> str:
    """As PEFT saves it, whichever adapter it belongs to."""
    bare = _OF_AN_ADAPTER.sub(lambda m: "" if m[1] == "modules_to_save" else f".{m[1]}", name)
    return PREFIX + bare.removeprefix(PREFIX)


def in_base(name: str) -> str:
    """The base's name for this tensor, or for the one that it replaces."""
    return _WRAPPED.sub("", re.sub(r"\.modules_to_save\.[^.]+", "", name.removeprefix(PREFIX)))


def beside_adapter(name: str, trained: str) -> str:
    """Only the trained adapter's tensors keep `PREFIX`."""
    owner = adapter_of(name)
    if owner is None:
        return in_base(name)
    return in_adapter(name) if owner == trained else name.removeprefix(PREFIX)


def when_merged(name: str, trained: str) -> str:
    """Only what the merged model does not have keeps `PREFIX`."""
    replaces = f".modules_to_save.{trained}." in name
    stays = adapter_of(name) is None and ".original_module." not in name
    return in_base(name) if replaces or stays else name
