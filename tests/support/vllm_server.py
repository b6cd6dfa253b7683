"""Runs a real vLLM server on the CPU, and makes a tiny model for it."""

import contextlib
import functools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch

from support.sidecar import ROOT, is_running

# Longer than a block of the prefix cache.
PROMPT = [(7 * i) % 250 + 1 for i in range(70)]

_FLAGS = """--host 127.0.0.1 --served-model-name policy --dtype bfloat16 --enforce-eager
--max-model-len 256 --max-num-seqs 16 --block-size 32 --kv-cache-memory-bytes 67108864
--kernel-config {"enable_jit_warmup":false} --compilation-config {"custom_ops":["none"]}
--disable-uvicorn-access-log""".split()  # noqa: SIM905

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CACHE_ROOT": str(ROOT / "build/vllm-cache"),
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": f"{ROOT}/clients/python:{ROOT}/tests:{ROOT}/tests/support/vllm_on_cpu/site",
    "TORCHDYNAMO_DISABLE": "1",
}
LOADS_ADAPTERS = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def tiny_model(folder):
    """A Llama with biases, a tie, a vocabulary that vLLM pads, and one key head for all ranks."""
    import transformers

    runpy.run_path(ROOT / "examples/demo/model_source.py")["generate"](folder)  # Its tokenizer.
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        attention_bias=True,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def masters(folder, step):
    """Random fp32 weights for the model in `folder`, with both names of its tie."""
    from safetensors.torch import load_file

    random = torch.Generator().manual_seed(step)
    weights = {
        name: torch.randn(tensor.shape, generator=random) * 0.1 + ("norm" in name)
        for name, tensor in sorted(load_file(folder / "model.safetensors").items())
    }
    return weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}


@functools.cache
def _launcher():
    """It ends with this process, which holds its input."""
    return subprocess.Popen(
        [sys.executable, "-m", "support.vllm_on_cpu.launcher"],
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


class Vllm:
    """`vllm serve MODEL FLAGS`, with its log in `directory`.

    It is forked from a process that has imported vLLM. With `cold` it is the executable itself,
    which variables such as LD_PRELOAD need.
    """

    def __init__(self, directory, model, *flags, ranks=1, env=None, cold=False, wait=True):
        if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
            raise RuntimeError("vLLM listens on every interface: use tools/test-engines")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(directory) / f"vllm-{port}.log"
        self.ranks, self.cold = ranks, cold
        words = [Path(sys.executable).with_name("vllm"), "serve", model, *_FLAGS, "--port", port]
        self.command = [*map(str, [*words, "--tensor-parallel-size", ranks, *flags])]
        self.env = ENVIRONMENT | (env or {})
        self.start(wait=wait)

    def start(self, *, wait=True):
        env = os.environ | self.env
        self.log.touch()
        if self.cold:
            with self.log.open("a") as log:
                self._process = subprocess.Popen(
                    self.command, env=env, stdout=log, stderr=log, start_new_session=True
                )
            self.pid = self._process.pid
        else:
            order = {"command": self.command, "env": env, "log": str(self.log)}
            print(json.dumps(order), file=_launcher().stdin, flush=True)
            self.pid = int(_launcher().stdout.readline())
        if wait:
            self.wait()

    def wait(self):
        deadline = time.monotonic() + 280
        try:
            while is_running(self.pid) and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    self.get("/version")
                    return self
                time.sleep(0.1)
            raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-8000:]}")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        """With its engine and workers, which can outlive it."""
        pid, self.pid = self.pid, None
        if pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            if self.cold:
                self._process.wait()
            while is_running(pid):
                time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def get(self, path):
        return self._call(path, None)

    def post(self, path, body=None, timeout=120):
        return self._call(path, json.dumps(body or {}).encode(), timeout)

    def _call(self, path, data, timeout=120):
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=timeout) as response:
                is_json = response.headers.get_content_type() == "application/json"
                return json.loads(response.read() or "null") if is_json else None
        except urllib.error.HTTPError as error:
            error.msg = error.read().decode()
            raise

    def rpc(self, method, *args):
        """Each rank's result."""
        reply = self.post("/collective_rpc", {"method": method, "args": [*map(str, args)]})
        return reply and reply["results"]

    def complete(self, prompt=PROMPT, *, timeout=120, **options):
        """The one choice of a greedy completion."""
        request = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        request |= {"logprobs": 5, "return_tokens_as_token_ids": True}
        request |= {"return_weight_versions": True, **options}
        return self.post("/v1/completions", request, timeout)["choices"][0]

    def load_adapter(self, name, folder, **options):
        self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **options})

    def logprobs(self, prompt=PROMPT, **options):
        """Of the likeliest tokens at each step. Equal weights and rank counts give equal ones."""
        return self.complete(prompt, **options)["logprobs"]["top_logprobs"]
