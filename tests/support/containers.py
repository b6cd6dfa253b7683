"""A stand-in for a container engine, so that commands run with their real paths and host names.

Each container has its own processes, host name, /run and /var/lib, on a host of a private
network. The rest of its files are this machine's, in place of an image's.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support.network import Network
from support.sidecar import EXECUTABLE, ROOT, Sidecar, eventually

DEPLOY = ROOT / "deploy"
WORKLOAD = [sys.executable, str(ROOT / "tests/deploy/workload.py")]


def tool(*words, **options):
    """The output of a program that must succeed. The test skips if it is not installed."""
    result = try_tool(*words, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def try_tool(*words, **options):
    require(words[0])
    return subprocess.run(words, capture_output=True, text=True, timeout=120, **options)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def make_secrets(folder, *names):
    tool(DEPLOY / "make-secrets", folder, *names)
    return folder


def on_the_double(request):
    """The variables that give a container GPUs."""
    request.getfixturevalue("double")
    names = ("UNSTICK_CUDA_DRIVER", "UNSTICK_NCCL", "GPU_DOUBLE_FAULTS")
    return {name: os.environ[name] for name in names}


def leaked(secrets, *texts):
    """The names of the tokens that one of the texts has."""
    tokens = {path.name: path.read_text().strip() for path in secrets.glob("*.token")}
    assert tokens
    return [name for name, token in tokens.items() if any(token in text for text in texts)]


class Site(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._network = self.enter_context(Network())
        self._containers = []
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "bin").mkdir()
        (folder / "bin/unstick").symlink_to(EXECUTABLE)
        self.env = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}/clients/python:{ROOT}/tests",
            # There is no DNS server here, and gRPC's own resolver would wait for one.
            "GRPC_DNS_RESOLVER": "native",
        }

    def add_host(self, *names):
        """Its address, its name and the words that enter its network."""
        ip, prefix = self._network.add_host()
        with (self.folder / "hosts").open("a") as hosts:
            print(ip, *names, file=hosts)
        return ip, names[0], prefix

    def new_folder(self, mode=0o700):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(mode)
        return folder

    def start(self, host, command=("sleep", "infinity"), **options):
        container = Container(self, host, command, **options)
        self.callback(container.kill)
        self._containers.append(container)
        return container

    def logs(self):
        return [container.log() for container in self._containers]


class Container:
    """`mounts` maps each path in it to a source, and whether that is read-only."""

    def __init__(self, site, host, command, mounts=None, env=None, uid=0, read_only=False):
        self.ip, name, network = host
        setup = [
            ["hostname", name],
            ["mount", "--bind", site.folder / "hosts", "/etc/hosts"],
            ["mount", "--bind", "/dev/null", "/etc/resolv.conf"],
            ["mount", "-t", "tmpfs", "none", "/run"],
            ["mount", "-t", "tmpfs", "none", "/var/lib"],
        ]
        for path, (source, locked) in (mounts or {}).items():
            setup.append(["mkdir", "-p", path if source.is_dir() else Path(path).parent])
            setup.append(["true"] if source.is_dir() else ["touch", path])
            setup.append(["mount", "--bind", "-o", "ro" if locked else "rw", source, path])
        if sockets := (env or {}).get("GPU_DOUBLE_FAULTS"):  # The double's, which stay writable.
            setup.append(["mount", "--bind", sockets, sockets])
        if read_only:
            setup += [["mount", "-o", "remount,bind,ro", at] for at in ("/run", "/var/lib", "/")]
        script = " && ".join(shlex.join(map(str, words)) for words in setup)
        script += ' && echo up && exec "$@"'

        variables = [f"{name}={value}" for name, value in (site.env | (env or {})).items()]
        self._inside = ["unshare", f"--map-user={uid}", f"--map-group={uid}"] if uid else []
        self._inside += ["env", "--ignore-environment", "--chdir=/", *variables]
        own = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._log = site.new_folder() / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*network, *own, "sh", "-c", script, "sh", *self._inside, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.await_log("up\n")
        self._pid = next(iter(Sidecar.children(self)), None)  # It may have ended already.
        self.enter = [*network, "nsenter", f"--target={self._pid}", "--mount", "--uts", "--pid"]

    def log(self):
        return self._log.read_text()

    def until(self, condition):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.log()
            return result

        return eventually(check)

    def await_log(self, text):
        self.until(lambda: text in self.log())

    def await_success(self, *words):
        # With pauses, since each try starts processes.
        self.until(lambda: self.try_run(*words).returncode == 0 or time.sleep(0.2))

    def command(self, *words):
        return [*self.enter, *self._inside, *map(str, words)]

    def try_run(self, *words, **options):
        return try_tool(*self.command(*words), **options)

    def run(self, *words, **options):
        return tool(*self.command(*words), **options)

    def command_lines(self):
        lines = []
        for path in Path(f"/proc/{self._pid}/root/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                lines.append(path.read_text().replace("\0", " ").strip())
        return [line for line in lines if line]

    def services(self):
        """The command lines of its `unstick` processes that still run."""
        lines = self.command_lines()
        return [one for one in lines if one.split()[0].endswith(("unstick", "/proc/self/exe"))]

    def files(self, pattern):
        root = Path(f"/proc/{self._pid}/root")
        return [str(path.relative_to(root)) for path in root.glob(pattern)]

    def wait(self):
        return self.process.wait(120)

    def stop(self):
        os.kill(self._pid, signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()
