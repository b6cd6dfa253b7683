import importlib.util
import multiprocessing

import support.job  # noqa: F401

if importlib.util.find_spec("megatron") is None:
    collect_ignore = ["test_training.py", "test_refusals.py", "test_verl_engine.py"]
else:
    multiprocessing.set_forkserver_preload(
        [
            "support.megatron_weights",
            "pytest",
            "transformers.models.auto.modeling_auto",
            "transformers.models.llama.modeling_llama",
            "unstick.integrations.megatron",
        ]
    )
