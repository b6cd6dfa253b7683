"""A real vision model, from the hub."""

import pytest
import torch

import unstick
from support.job import run_job
from support.sidecar import succeeds

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def train_and_save(folder, address):
    import PIL.Image
    import transformers

    load = transformers.AutoModelForImageTextToText.from_pretrained
    model, processor = (
        load(MODEL, dtype=torch.float32),
        transformers.AutoProcessor.from_pretrained(MODEL),
    )
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]

    def question(processor):
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        image = PIL.Image.new("RGB", (64, 64), "red")
        return processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")

    def answer(model, processor):
        made = model.eval().generate(
            **question(processor),
            max_new_tokens=3,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(made.logits)

    model.model.vision_model.requires_grad_(
        False
    )  # Its backward pass takes minutes in bf16 on a CPU.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    with unstick.attach(model, optimizer, address=address) as bridge:
        batch = question(processor)
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
        trained = answer(model, processor)
        bridge.save_pretrained(folder)
    assert model.dtype == torch.float32
    assert torch.equal(
        answer(load(folder), transformers.AutoProcessor.from_pretrained(folder)), trained
    )


@pytest.mark.timeout(900)
def test_it_trains_on_an_image_and_its_saved_folder_answers_alike(serve, tmp_path):
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot_download(
            MODEL, allow_patterns=["*.safetensors", "*.json", "*.txt"], ignore_patterns="*/*"
        )
    except errors.LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is neither cached nor within reach")
    address = serve().address
    run_job(None, train_and_save, tmp_path / "saved", address)

    with unstick.Publisher(address, run="by id", files=MODEL) as publisher:
        publisher.publish({"w": torch.ones(1)}, 1)
    succeeds("pull", tmp_path / "by id", "--run", "by id", "--address", address)
    assert (tmp_path / "by id/tokenizer.json").exists()
