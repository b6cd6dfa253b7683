"""Finds the demo's model: a folder, a download, or failing the hub a small generated one."""

import sys
from pathlib import Path
from typing import Any

import torch


def find_model(name: str, scratch: Path) -> Path:
    from huggingface_hub import errors, snapshot_download

    if Path(name).is_dir():
        print(f"Model: the folder {name}")
        return Path(name)
    patterns = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
    try:
        folder = snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    except errors.LocalEntryNotFoundError:
        print(f"Model: the hub cannot be reached for {name}, so a small generated one stands in.")
        return generate(scratch)
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        sys.exit(f"{name} is neither a folder nor a model on the hub: {error}")
    print(f"Model: {name}")
    return Path(folder)


def generate(folder: Path) -> Path:
    transformers = _transformers()
    config = transformers.LlamaConfig(
        vocab_size=4001,
        hidden_size=256,
        intermediate_size=701,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def load_model(folder: Path, dtype: torch.dtype) -> Any:  # noqa: ANN401
    return _transformers().AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def load_tokenizer(folder: Path) -> Any:  # noqa: ANN401
    """None if the model has none."""
    if not any(folder.glob("tokenizer*")):
        return None
    return _transformers().AutoTokenizer.from_pretrained(folder)


def _transformers() -> Any:  # noqa: ANN401
    # Imported late, so that the demo's processes do this slow work side by side.
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
