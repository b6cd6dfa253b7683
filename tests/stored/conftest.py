import subprocess
from pathlib import Path

import pytest

from support.sidecar import eventually

MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "weights"


@pytest.fixture
def keeping(serve, folder):
    """Like `serve`. All that it starts share one --weights-dir."""
    return lambda *flags, **options: serve("--weights-dir", folder, *flags, **options)


@pytest.fixture(scope="session")
def _slow_disk_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("slow-disk") / "slow_disk.so"
    source = Path(__file__).with_name("slow_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


class Gates:
    """See slow_disk.c. `env` is for the sidecar."""

    def __init__(self, library, folder):
        self._folder = folder
        folder.mkdir()
        self.env = {"LD_PRELOAD": str(library), "GATES": str(folder)}

    def close(self, name, once=False):
        """With `once`, only the first thread that comes is held up."""
        (self._folder / (f"{name}.once" if once else name)).touch()

    def wait_at(self, name):
        eventually((self._folder / f"{name}.reached").exists)

    def open(self):
        for path in self._folder.iterdir():
            path.unlink()


@pytest.fixture
def gates(_slow_disk_library, tmp_path, serve):
    """It depends on `serve`, so that the gates open before the sidecars are stopped."""
    made = Gates(_slow_disk_library, tmp_path / "gates")
    yield made
    made.open()


class SmallDisk:
    """A tmpfs at `path`, for the processes that are started with `prefix`."""

    def __init__(self, path, pid):
        self.path = path
        self.prefix = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self.outside = Path(f"/proc/{pid}/root{path}")

    def fill(self, leaving=0):
        with open(self.outside / "filler", "wb", buffering=0) as file:
            with pytest.raises(OSError, match="No space left"):  # noqa: PT012
                while True:
                    file.write(bytes(MIB))
            file.truncate(file.tell() - leaving)

    def clear(self):
        (self.outside / "filler").unlink()


@pytest.fixture
def small_disk(short_path):
    path = short_path / "small"
    path.mkdir()
    script = 'mount -t tmpfs -o size=40m tmpfs "$0" && echo && exec cat'
    words = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, path]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a tmpfs in a namespace")
        yield SmallDisk(path, holder.pid)
