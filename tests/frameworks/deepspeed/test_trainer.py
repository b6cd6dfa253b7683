"""transformers' Trainer with a DeepSpeed configuration."""

import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import unstick.integrations.transformers
from support import deepspeed_ranks as ds
from support import training
from support.job import run_job
from support.sidecar import succeeds


class Checker(transformers.TrainerCallback):
    def __init__(self, trainer, address):
        self._trainer, self._address, self.served = trainer, address, {}

    def on_train_begin(self, *_, **__):
        self._witness = ds.Witness(self._trainer.model)

    def on_step_begin(self, args, state, control, **_):
        self._expected = ds.rounded(self._trainer.model_wrapped, state.global_step)
        self.served[state.global_step] = training.served(self._address)
        training.assert_same(self.served[state.global_step], self._expected)
        self._witness.seen.clear()
        dist.barrier()

    def on_step_end(self, *_, **__):
        self._witness.assert_saw(self._expected)


def train(address, folder, resume):
    ds.join()
    # With use_cpu=True, which it asks for, the trainer would leave DeepSpeed out.
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    config = ds.configuration("3", gradient_clipping="auto")
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    model, losses = ds.build(), iter([3, 1, 2, 3][resume or 0 :])
    arguments = transformers.TrainingArguments(
        folder,
        deepspeed=config,
        bf16=True,
        optim="adamw_torch",
        learning_rate=1e-3,
        max_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_steps=1,
        eval_strategy="steps",
        load_best_model_at_end=not resume,
        metric_for_best_model="made_up_loss",
        disable_tqdm=True,
    )
    rows = [{name: tensor[0] for name, tensor in ds.batch().items()}] * 16
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda _: {"made_up_loss": next(losses)},
    )
    unstick.integrations.transformers.attach(trainer, address=address)
    trainer.add_callback(checker := Checker(trainer, address))
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    versions = [
        line["unstick/version"] for line in trainer.state.log_history if "unstick/version" in line
    ]
    if not resume:
        training.assert_same(training.served(address), checker.served[2])
    return versions


def test_a_trainer_is_served_ends_with_its_best_model_and_resumes(sidecar, tmp_path):
    versions, _ = run_job(2, train, sidecar.address, tmp_path, None)
    assert versions == [2, 3, 4, 5]
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3, 4, 2]
    # The model in a checkpoint is the served one, and its masters lie in DeepSpeed's folder.
    succeeds("pull", tmp_path / "pulled", "--address", sidecar.address)
    saved = load_file(tmp_path / "checkpoint-2/model.safetensors")
    training.assert_same(saved, load_file(tmp_path / "pulled/model.safetensors"))
    records = (tmp_path / "checkpoint-2").rglob("unstick-rounding.json")
    assert [record.parent.name for record in records] == ["global_step2"]

    run_job(2, train, sidecar.address, tmp_path, 3)
    assert training.published_steps(sidecar.address)[6:] == [3, 4]
