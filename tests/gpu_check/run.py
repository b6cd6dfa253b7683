"""Runs each check of a bundle in a process of its own, under a deadline, and prints a table."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

CHECKS = Path(__file__).resolve().parent
BUNDLE = CHECKS.parent

# The deadlines add up to less than eight minutes.
DEADLINES = {
    "doctor": 60,
    "bits": 45,
    "statistics": 20,
    "bandwidth": 30,
    "processes": 90,
    "links": 70,
    "sanitizer": 90,
    "speed": 70,
}
IMPORT_SECONDS = 45
INTERRUPT_SECONDS = 5


def environment(scratch):
    """It only says where the bundle is. NCCL is found and set up as for any user."""
    return os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(BUNDLE / "python"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "UNSTICK_TEST_EXECUTABLE": str(BUNDLE / "bin/unstick"),
        "UNSTICK_RUNTIME_DIR": str(scratch / "runtime"),
    }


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
    parser.add_argument("--logs", type=Path, help="a folder for logs.tar.gz (default: a new one)")
    parser.add_argument("--only", action="append", choices=DEADLINES, help="repeatable")
    arguments = parser.parse_args()
    folder = (arguments.logs or Path(tempfile.mkdtemp(prefix="unstick-gpu-check-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / "logs.tar.gz"

    start, results = time.monotonic(), []
    table = [f"{'CHECK':<76} {'RESULT':<8} {'SECONDS':>7}"]
    print(table[0])
    with tempfile.TemporaryDirectory(prefix="unstick-") as scratch:
        variables, logs = environment(Path(scratch)), Path(scratch, "logs")
        logs.mkdir()
        # The first import comes from a cold disk, which is no check's fault.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-c", "import torch"], env=variables, timeout=IMPORT_SECONDS
            )
        for check in arguments.only or DEADLINES:
            for name, result, seconds, notes in run_check(check, arguments.device, logs, variables):
                table.append(f"{check + ': ' + name:<76} {result:<8} {seconds:7.1f}{notes}")
                print(table[-1], flush=True)
                results.append(result)
            # After each check, since the whole run may be cut short.
            (logs / "table.txt").write_text("\n".join(table) + "\n")
            with tarfile.open(archive, "w:gz") as packed:
                packed.add(logs, "logs")
    counts = ", ".join(f"{results.count(word)} {word}" for word in ("ok", "skipped", "FAILED"))
    print(f"\n{arguments.device}: {counts}, in {time.monotonic() - start:.0f} s. Logs: {archive}")
    return "FAILED" in results


if __name__ == "__main__":
    sys.exit(main())
