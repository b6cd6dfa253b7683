"""Starts a coordinator, and sidecars on the nodes of a Ray cluster. See docs/deploy.md."""

import collections
import contextlib
import os
import secrets
import select
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from _unstick_command import with_nccl
from unstick import _address, _checks
from unstick._executable import find_executable
from unstick.errors import DeadlineError, RefusedError, UnavailableError, UnstickError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Sidecars"]

_LISTENING_ON = "listening on "
_STOP_SECONDS = 30.0


class _Node(NamedTuple):
    id: str
    ip: str
    has_gpus: bool


def _distinct_nodes(table: Sequence[Mapping[str, Any]], own: str) -> list[_Node]:
    """The live ones of `ray.nodes()`, one for each address. That of the `own` node comes first."""
    by_ip: dict[str, _Node] = {}
    for row in sorted(table, key=lambda row: row["NodeID"] != own):
        if row["Alive"]:
            node = _Node(row["NodeID"], row["NodeManagerAddress"], "GPU" in row["Resources"])
            if node.ip not in by_ip or node.has_gpus > by_ip[node.ip].has_gpus:
                by_ip[node.ip] = node
    return list(by_ip.values())


def _with_port(ip: str, port: int | str) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def _flags(name: str, flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str):
        raise RefusedError(f"{name} must be a list of words, not {flags!r}")
    return [_checks.text(name, flag) for flag in flags]


class _NodeActor:
    """The actor that owns one node's folder and process. The process ends when it does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stack = contextlib.ExitStack()

    def lead(self, ip: str, words: list[str], timeout: float) -> tuple[str, dict[str, str]]:
        """Starts the coordinator. Returns its address, and the files that members need."""
        member, admin, stats = (secrets.token_hex(24) for _ in range(3))
        tokens = f"{member} read,publish\n{admin} admin\n{stats} stats\n"
        self._write({"tokens": tokens, "admin.token": admin, "stats.token": stats})
        certificate, key = self._folder / "tls.crt", self._folder / "tls.key"
        _certify(ip, certificate, key)
        flags = [f"--listen=unix:{self._folder}/sidecar.sock", f"--listen={_with_port(ip, 0)}"]
        flags += [f"--tls-cert={certificate}", f"--tls-key={key}"]
        flags += [f"--tokens-file={self._folder}/tokens"]
        address = self._start([*words, *flags], timeout)[1]
        return address, {"tls.crt": certificate.read_text(), "member.token": member}

    def join(self, address: str, files: dict[str, str], words: list[str], timeout: float) -> None:
        self._write(files)
        flags = [f"--join={address}", f"--tls-ca={self._folder}/tls.crt"]
        self._start([*words, *flags, f"--token-file={self._folder}/member.token"], timeout)

    def stop(self) -> None:
        self._stack.close()

    def _write(self, files: Mapping[str, str]) -> None:
        try:
            self._folder.mkdir(mode=0o700)
            self._stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            for name, text in files.items():
                (self._folder / name).write_text(text)
        except OSError as error:
            raise UnavailableError(f"cannot make the sidecars' folder: {error}") from None

    def _start(self, words: list[str], timeout: float) -> list[str]:
        variables = {
            "UNSTICK_STATE_DIR": str(self._folder / "state"),
            **with_nccl(os.environ),
            "UNSTICK_RUNTIME_DIR": str(self._folder),
        }
        process = subprocess.Popen(
            [find_executable(), *words, f"--exit-with={os.getpid()}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
        )
        self._stack.callback(_end, process)
        assert process.stdout is not None
        latest: collections.deque[str] = collections.deque(maxlen=5)
        relay = threading.Thread(target=_relay, args=(process, latest), daemon=True)
        relay.start()
        if not select.select([process.stdout], [], [], timeout)[0]:
            raise DeadlineError(f"waited {timeout:g} s for `unstick {words[0]}` to start")
        lines = os.read(process.stdout.fileno(), 1 << 16).decode().splitlines()  # One write.
        if not lines:
            relay.join(5)
            raise UnavailableError(f"`unstick {words[0]}` said {''.join(latest).strip()}")
        return [one.removeprefix(_LISTENING_ON) for one in lines if one.startswith(_LISTENING_ON)]


def _certify(ip: str, certificate: Path, key: Path) -> None:
    """Members trust this one certificate, so it needs no authority."""
    command = ["openssl", "req", "-x509", "-days", "3650", "-nodes", "-subj", "/CN=Unstick"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-addext", f"subjectAltName=IP:{ip},IP:127.0.0.1,DNS:localhost"]
    command += ["-keyout", str(key), "-out", str(certificate)]
    if shutil.which("openssl") is None:
        raise UnavailableError("there is no `openssl` to make the coordinator's certificate with")
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if result.returncode != 0:
        raise UnavailableError(f"cannot make a certificate: openssl said {result.stderr.strip()}")


def _relay(process: "subprocess.Popen[bytes]", latest: "collections.deque[str]") -> None:
    """Puts its log in Ray's."""
    assert process.stderr is not None
    for line in process.stderr:
        latest.append(line.decode(errors="replace"))
        print(latest[-1], end="", file=sys.stderr, flush=True)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS / 2)
    except subprocess.TimeoutExpired:
        process.kill()


class Sidecars:
    """A coordinator on this node, and a sidecar on every GPU of the cluster.

    With `device="cpu"`, or if "auto" finds no GPU, each node gets one CPU sidecar instead. They
    reserve none of Ray's resources, and end at `close` or with the job. Nodes reach the
    coordinator with TLS and a token that are made for this job.

    `coordinator_flags` and `sidecar_flags` are those of the command line. Each node keeps its
    sockets and secrets in `folder`, a private one in `directory`.
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        coordinator_flags: Sequence[str] = (),
        sidecar_flags: Sequence[str] = (),
        directory: str | os.PathLike[str] = "/tmp",  # Not TMPDIR: too long for a socket's name.
        timeout: float = 120.0,
    ) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise RefusedError(f"device must be auto, cpu or cuda, not {device!r}")
        if not ray.is_initialized():
            raise RefusedError("call ray.init() before starting sidecars")
        leading = _flags("coordinator_flags", coordinator_flags)
        serving = _flags("sidecar_flags", sidecar_flags)
        self._timeout = _checks.seconds("timeout", timeout)
        nodes = self._live_nodes()
        gpus = any(node.has_gpus for node in nodes)
        if device == "cuda" and not gpus:
            raise RefusedError("device is cuda, but no node of this Ray cluster has a GPU")
        self._on_gpus = gpus and device != "cpu"
        self._host = ["host", f"--devices={'all' if self._on_gpus else 'cpu'}", *serving]
        self._actors: dict[_Node, Any] = {}
        self._closed = False
        self.folder = Path(directory).absolute() / f"unstick-ray-{secrets.token_hex(6)}"
        self.address = _address.resolve(f"unix:{self.folder}/sidecar.sock")
        """On any node with sidecars, and on this one, it leads to them."""

        first = nodes[0]
        words = [*(self._host if self._serves(first) else ["coordinator"]), *leading]
        with self._or_stopped([first]):
            call = self._start_actor(first).lead.remote(first.ip, words, self._timeout)
            ((address, self._files),) = self._results({first: call})
            self.coordinator: str = address
            """Its HOST:PORT, for clients outside the cluster."""
            self.refresh()

    @property
    def nodes(self) -> list[str]:
        """Ray's IDs of the nodes with sidecars."""
        return [node.id for node in self._actors if self._serves(node)]

    def refresh(self) -> None:
        """Starts sidecars on the nodes that have joined Ray since, and forgets those that left."""
        if self._closed:
            raise UnstickError("these sidecars are closed")
        alive = {row["NodeID"] for row in ray.nodes() if row["Alive"]}
        self._actors = {node: one for node, one in self._actors.items() if node.id in alive}
        known = {node.ip for node in self._actors}
        new = [node for node in self._live_nodes() if self._serves(node) and node.ip not in known]
        arguments = (self.coordinator, self._files, self._host, self._timeout)
        with self._or_stopped(new):
            self._results({node: self._start_actor(node).join.remote(*arguments) for node in new})

    def close(self) -> None:
        """Ends them, and removes each node's folder."""
        self._closed = True
        nodes = list(self._actors)
        self._stop(nodes[1:])  # The members first, so that they do not miss their coordinator.
        self._stop(nodes[:1])

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _live_nodes() -> list[_Node]:
        return _distinct_nodes(ray.nodes(), ray.get_runtime_context().get_node_id())

    def _serves(self, node: _Node) -> bool:
        return node.has_gpus or not self._on_gpus

    def _start_actor(self, node: _Node) -> Any:  # noqa: ANN401
        actor = ray.remote(_NodeActor).options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            # Ray may hide the GPUs from an actor that reserves none.
            runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
        )
        self._actors[node] = actor.remote(self.folder)
        return self._actors[node]

    def _results(self, calls: Mapping[_Node, Any]) -> list[Any]:
        # The actors' own deadlines come first, unless Ray cannot even start them.
        deadline = time.monotonic() + 2 * self._timeout
        results = []
        for node, call in calls.items():
            try:
                results.append(ray.get(call, timeout=max(0, deadline - time.monotonic())))
            except ray.exceptions.GetTimeoutError:
                raise DeadlineError(f"waited {2 * self._timeout:g} s for node {node.ip}") from None
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if isinstance(cause, UnstickError):
                    raise type(cause)(f"on node {node.ip}, {cause}") from None
                raise UnavailableError(f"Ray could not start sidecars on node {node.ip}") from error
        return results

    @contextlib.contextmanager
    def _or_stopped(self, nodes: Sequence[_Node]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop(nodes)
            raise

    def _stop(self, nodes: Sequence[_Node]) -> None:
        actors = [self._actors.pop(node) for node in nodes if node in self._actors]
        if actors and ray.is_initialized():  # Otherwise they have ended with the job.
            calls = [actor.stop.remote() for actor in actors]
            ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)
            for actor in actors:
                ray.kill(actor)
