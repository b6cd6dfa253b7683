"""Sidecars that belong to one job: `unstick host` on each of its hosts."""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.parse
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from _unstick_command import with_nccl
from unstick._executable import find_executable
from unstick._native import uuid_of
from unstick.credentials import Credentials
from unstick.errors import RefusedError, UnavailableError
from unstick.trainer.options import Options
from unstick.trainer.ranks import Ranks

_START_SECONDS = 60.0
_OF_THE_JOB = ("UNSTICK_CONFIG", "UNSTICK_HTTP", "UNSTICK_JOIN", "UNSTICK_LISTEN")
_PAGE_AT = "status page at "


class RankDevice(NamedTuple):
    host: str
    gpu: str | None
    """A UUID, because each rank may see the GPUs under other numbers."""


def gpus_to_serve(devices: Sequence[RankDevice], rank: int) -> list[str] | None:
    """The GPUs of this rank's host, or None if it is for another rank to start their sidecars."""
    host = devices[rank].host
    if any(one.host == host for one in devices[:rank]):
        return None
    return list(dict.fromkeys(d.gpu for d in devices if d.host == host and d.gpu is not None))


def check_whole_gpus(devices: Sequence[RankDevice]) -> None:
    gpus = {one.gpu for one in devices if one.gpu is not None}
    if len(gpus) > 1 and any(gpu.startswith("MIG-") for gpu in gpus):
        raise RefusedError(
            f"this job has {len(gpus)} GPUs, among them MIG instances, which can reach no other "
            "GPU: use whole GPUs, or one instance"
        )


def listen_address(options: Options, hosts: int) -> str | None:
    """None stands for a private socket."""
    if options.listen is not None or (hosts == 1 and not options.insecure):
        return options.listen
    tokens = os.environ.get("UNSTICK_TOKENS_FILE") or os.environ.get("UNSTICK_TOKENS")
    if not (options.insecure or (tokens and os.environ.get("UNSTICK_TLS_CERT"))):
        raise RefusedError(
            f"this job spans {hosts} hosts, so its sidecars must listen on the network: give them "
            "UNSTICK_TLS_CERT, UNSTICK_TLS_KEY and UNSTICK_TOKENS_FILE, or pass insecure=True if "
            "you trust the network, or the address= of sidecars that you run"
        )
    return "0.0.0.0:0"


def reachable(address: str) -> str:
    """How other hosts name a listener of rank 0's."""
    host, _, port = address.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        host = os.environ.get("MASTER_ADDR") or socket.getfqdn()
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return address


def environment_for(ours: Mapping[str, str], credentials: Credentials) -> dict[str, str]:
    """The sidecars take their settings from it, but not their place, which is the job's own."""
    variables = {name: value for name, value in ours.items() if name not in _OF_THE_JOB}
    if credentials.token or credentials.token_file:
        variables["UNSTICK_TOKEN"] = credentials.token or ""
        variables["UNSTICK_TOKEN_FILE"] = os.fspath(credentials.token_file or "")
    if credentials.tls_ca:
        variables["UNSTICK_TLS_CA"] = os.fspath(credentials.tls_ca)
    return variables


class JobSidecars:
    """Collective. They end at `close`, or with the process that started them."""

    def __init__(self, ranks: Ranks, device: torch.device, options: Options) -> None:
        self._options = options
        self._page: str | None = None
        self._stop: weakref.finalize[..., JobSidecars] | None = None
        gpu = uuid_of(device.index) if device.type == "cuda" else None
        # torchrun numbers its nodes, which tells apart containers that share a host name.
        mine = RankDevice(f"{socket.gethostname()}/{os.environ.get('GROUP_RANK')}", gpu)
        devices = [RankDevice(*one) for one in ranks.gather(mine)]
        check_whole_gpus(devices)
        listen = listen_address(options, len({one.host for one in devices}))
        gpus = gpus_to_serve(devices, ranks.rank)
        try:
            self.address: str = ranks.from_first(
                lambda: reachable(self._start(gpus or [], listen=listen))
            )
            with ranks.together():
                if ranks.rank > 0 and gpus is not None:
                    self._start(gpus, join=self.address)
        except BaseException:
            self.close()
            raise
        if ranks.rank == 0:
            print(
                "unstick: started sidecars for this job. Engines and `unstick status` reach them "
                f"with UNSTICK_ADDRESS={self.address}",
                file=sys.stderr,
                flush=True,
            )
        if self._page is not None:
            print(f"unstick: the status page is at {self._page}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._stop is not None:
            self._stop()

    def _start(self, gpus: list[str], *, listen: str | None = None, join: str | None = None) -> str:
        command = [find_executable(), "host", "--exit-with", str(os.getpid())]
        command += ["--devices", ",".join(f"cuda:{n}" for n in range(len(gpus))) or "cpu"]
        command += ["--insecure"] if self._options.insecure else []
        # Not TMPDIR, which schedulers make too long for a socket's name.
        folder = Path(tempfile.mkdtemp(prefix="unstick-job-", dir="/tmp"))
        if join is None:
            command += ["--listen", listen or f"unix:{folder}/job.sock", "--state-dir", str(folder)]
            command += [] if self._options.http is None else ["--http", self._options.http]
        else:
            command += ["--join", join]
        variables = environment_for(
            with_nccl(os.environ), self._options.credentials or Credentials()
        )
        variables["UNSTICK_RUNTIME_DIR"] = str(folder)
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        with (folder / "log").open("w") as log:
            # In a session of their own they outlive a Ctrl-C that the trainer handles.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                text=True,
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, process, folder, os.getpid())
        assert process.stdout is not None
        ready = select.select([process.stdout], [], [], _START_SECONDS)[0]
        line: str = process.stdout.readline() if ready else ""
        if not line.startswith("listening on "):
            said = (folder / "log").read_text().strip() or f"nothing in {_START_SECONDS:g} s"
            raise UnavailableError(f"the job's sidecars did not start; `unstick host` said {said}")
        if join is None and self._options.http not in (None, "off"):
            # All lines come in one write, so this does not wait.
            page = next(later for later in process.stdout if later.startswith(_PAGE_AT))
            url = urllib.parse.urlsplit(page.removeprefix(_PAGE_AT).strip())
            self._page = f"{url.scheme}://{reachable(url.netloc)}/"
        return line.removeprefix("listening on ").strip()


def _stop(process: "subprocess.Popen[str]", folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked data loader.
        return
    with process:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
