"""Takes commands from the manual's pages and runs them, so that a page cannot rot."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from support.sidecar import EXECUTABLE, ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language, instead=None):
    """The page's code in that language, with each key of `instead` replaced by its value.

    Unpack them all, so that a block that is added to the page must be added to its test.
    """
    text = (ROOT / page).read_text()
    for old, new in (instead or {}).items():
        assert old in text, f"{page} no longer has {old}"
        text = text.replace(old, str(new))
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def local_host():
    """For `blocks`: `unstick host` on the CPU, with the test's sockets and not the user's."""
    sockets = os.environ["UNSTICK_RUNTIME_DIR"]
    return {"unstick host": "unstick host --devices cpu", "/tmp/unstick-$UID": sockets}


class Shell(contextlib.ExitStack):
    """Bash in `folder`, with this build's `unstick` and `python`. `prefix` enters another host."""

    def __init__(self, folder, prefix=()):
        super().__init__()
        path = [EXECUTABLE.parent, Path(sys.executable).parent, *os.get_exec_path()]
        env = os.environ | {"PATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": ""}
        env |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "no_proxy": "*"}
        self._bash = [*prefix, "bash", "-ec"]
        self._options = {"cwd": folder, "env": env, "text": True}

    def run(self, commands, given=""):
        """What they print. Each must succeed."""
        words = [*self._bash, commands]
        result = subprocess.run(words, input=given, capture_output=True, **self._options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def python(self, script):
        return self.run("python -", script)

    def exports(self, commands):
        """The variables of Unstick that are set after them."""
        return dict(re.findall(r"(?m)^(UNSTICK_\w+)=(.*)", self.run(f"{commands}\nenv")))

    def start(self, server):
        """Returns once it listens, and stops it when the shell is closed."""
        words = [*self._bash, f"exec {server}"]
        process = self.enter_context(
            subprocess.Popen(words, stdout=subprocess.PIPE, **self._options)
        )
        self.callback(process.terminate)
        assert process.stdout.readline().startswith("listening on ")
