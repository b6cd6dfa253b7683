"""A real vLLM server on the CPU. This runs in vLLM's environment, on one of the hosts."""

from pathlib import Path

from harness import support


class VllmHost:
    def __init__(self, ip: str, logs: Path, model: str) -> None:
        flags = ["--load-format", "dummy", "--weight-transfer-config", '{"backend": "unstick"}']
        # The coordinator may be on another host of the private network.
        self._server = support("vllm_server").Vllm(logs, model, *flags, "--host", "0.0.0.0")
        self._ip = ip

    def url(self) -> str:
        return str(self._server.url).replace("127.0.0.1", self._ip)

    def close(self) -> None:
        self._server.kill()
