"""Small trainers of TRL and transformers, on a CPU."""

import os

import torch
import torch.distributed as dist


def grpo(folder, out, *, peft_config=None, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    defaults = {
        "max_steps": 3,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_generations": 2,
        "max_completion_length": 4,
        "save_strategy": "no",
    }
    return GRPOTrainer(
        model=folder,
        reward_funcs=lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": ["a", "bc", "def", "g"] * 4}),
        args=GRPOConfig(output_dir=str(out), use_cpu=True, **defaults | settings),
        peft_config=peft_config,
    )


def other(kind, folder, out, *, peft_config=None, **settings):
    """`kind` is Trainer, SFT, DPO or RLOO."""
    import transformers
    import trl
    from datasets import Dataset

    words = ["a", "bc", "def", "g"] * 4
    usual = {"max_steps": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 2}
    settings = {"output_dir": str(out), "use_cpu": True, "save_strategy": "no", **usual, **settings}
    if kind == "Trainer":
        rows = [[n, n + 1, n + 5] for n in range(16)]
        data = Dataset.from_dict({"input_ids": rows, "labels": rows})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        arguments = transformers.TrainingArguments(**settings)
        return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    columns, more = {"prompt": words}, {}
    if kind == "SFT":
        columns = {"text": [word * 3 for word in words]}
    elif kind == "DPO":
        columns |= {"chosen": [" x"] * 16, "rejected": [" yz"] * 16}
    else:
        settings |= {"num_generations": 2, "max_completion_length": 4}
        more = {"reward_funcs": lambda completion_ids, **_: [sum(i) / 100 for i in completion_ids]}
    return getattr(trl, f"{kind}Trainer")(
        model=folder,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=Dataset.from_dict(columns),
        peft_config=peft_config,
        **more,
    )
