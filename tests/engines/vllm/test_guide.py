"""The commands of the guide to a loop of one's own, with the tiny model."""

import re
import shlex

from support.guides import MODEL, Shell, blocks, local_host

PAGE = "docs/guides/own-loop.md"


def test_each_step_samples_the_last_version(start_vllm, model, tmp_path):
    # On a CPU, vLLM needs more than the page says, so the fixture starts it.
    before, flags = blocks(PAGE, "sh")[0].split(f" vllm serve {MODEL}")
    env = {"VLLM_SERVER_DEV_MODE": "0"} | dict(word.split("=") for word in shlex.split(before))
    with start_vllm(*shlex.split(flags), env=env) as server, Shell(tmp_path) as shell:
        instead = {MODEL: model, "http://127.0.0.1:8000": server.url} | local_host()
        _, host, train, look = blocks(PAGE, "sh", instead)
        (script,), (shown,) = blocks(PAGE, "python", instead), blocks(PAGE, "text")
        (tmp_path / "train.py").write_text(script)
        shell.start(host)
        assert shown in shell.run(train)
        output = shell.run(look)
        assert re.search(r" 4 +read-back +serving", output), output
        assert "No alarms" in output
