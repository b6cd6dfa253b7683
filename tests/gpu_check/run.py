"""Runs each check of a bundle in a process of its own, under a deadline, and prints a table."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

CHECKS = Path(__file__).resolve().parent
BUNDLE = CHECKS.parent

# The deadlines add up to less than eight minutes.
DEADLINES = {
    "bits": 50,
    "statistics": 25,
    "bandwidth": 30,
    "processes": 90,
    "links": 90,
    "sanitizer": 120,
    "speed": 70,
}
IMPORT_SECONDS = 45
INTERRUPT_SECONDS = 5


def environment(scratch, logs):
    paths = [BUNDLE / "python"]
    if importlib.util.find_spec("numpy") is None:
        for wheel in (BUNDLE / "wheels").glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(scratch / "packages")
        paths.append(scratch / "packages")
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "UNSTICK_TEST_EXECUTABLE": str(BUNDLE / "bin/unstick"),
        "UNSTICK_RUNTIME_DIR": str(scratch / "runtime"),
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(logs / "nccl.%p.log"),
    }
    # Where NCCL came with PyTorch, it is not on the loader's path.
    nvidia = importlib.util.find_spec("nvidia")
    for folder in nvidia.submodule_search_locations if nvidia else ():
        if (library := Path(folder, "nccl/lib/libnccl.so.2")).exists():
            variables["UNSTICK_NCCL"] = os.environ.get("UNSTICK_NCCL", str(library))
    return os.environ | variables


def rows_of(report):
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
        result, notes = "ok", [one.get("value") for one in case.iter("property")]
        for tag, word in (("skipped", "skipped"), ("failure", "FAILED"), ("error", "FAILED")):
            if (found := case.find(tag)) is not None:
                result = word
                notes.append((found.get("message") or "").partition("\n")[0][:200])
        name = case.get("name").removeprefix("test_").replace("_", " ")
        yield name, result, float(case.get("time")), "".join(f"\n    {note}" for note in notes)


def run_check(name, device, logs, variables):
    report, log = logs / f"{name}.xml", logs / f"{name}.log"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", CHECKS / f"check_{name}.py", f"--device={device}"]
    command += ["-c", CHECKS / "pytest.ini", f"--junitxml={report}"]
    start = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=variables, start_new_session=True
        )
    try:
        problem = f"exited with {process.wait(DEADLINES[name])}"
    except subprocess.TimeoutExpired:
        problem = f"not finished after {DEADLINES[name]} s"
        # Then pytest still writes what it has.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    rows = list(rows_of(report)) if report.exists() else []
    if process.returncode != 0 and not any(row[1] == "FAILED" for row in rows):
        rows.append(("as a whole", "FAILED", time.monotonic() - start, problem))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to try the bundle")
    parser.add_argument("--logs", type=Path, help="a folder for the logs (default: a new one)")
    parser.add_argument("--only", action="append", choices=DEADLINES, help="repeatable")
    arguments = parser.parse_args()
    logs = (arguments.logs or Path(tempfile.mkdtemp(prefix="unstick-gpu-check-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)

    start, results = time.monotonic(), []
    print(f"{'CHECK':<76} {'RESULT':<8} {'SECONDS':>7}")
    with tempfile.TemporaryDirectory(prefix="unstick-") as scratch:
        variables = environment(Path(scratch), logs)
        # The first import comes from a cold disk, which is no check's fault.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-c", "import torch"], env=variables, timeout=IMPORT_SECONDS
            )
        for check in arguments.only or DEADLINES:
            for name, result, seconds, notes in run_check(check, arguments.device, logs, variables):
                print(f"{check + ': ' + name:<76} {result:<8} {seconds:7.1f}{notes}", flush=True)
                results.append(result)
    counts = ", ".join(f"{results.count(word)} {word}" for word in ("ok", "skipped", "FAILED"))
    print(f"\n{arguments.device}: {counts}, in {time.monotonic() - start:.0f} s. Logs: {logs}")
    return "FAILED" in results


if __name__ == "__main__":
    sys.exit(main())
