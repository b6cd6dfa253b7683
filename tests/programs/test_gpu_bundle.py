"""The GPU checks' bundle runs on the CPU, so that its first real run cannot fail on packaging."""

import os
import subprocess
import sys
import tarfile

import pytest

from support.sidecar import ROOT


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([ROOT / "tools/make-gpu-bundle", folder / "made"], check=True)
    return (folder / "made").rename(folder / "moved")


def run(bundle, *words):
    variables = os.environ | {"PYTHON": sys.executable}
    words = [bundle / "run.sh", "--logs", bundle.parent / "logs", *words]
    return subprocess.run(words, cwd="/", env=variables, capture_output=True, text=True)


def test_it_brings_its_own_libraries_and_package(bundle):
    for binary in ("python/unstick/bin/unstick", "python/unstick/libunstick_kernels_c.so"):
        lines = subprocess.check_output(["ldd", bundle / binary], text=True).splitlines()
        outside = {line.split()[0] for line in lines if "=>" in line and str(bundle) not in line}
        assert outside <= {"libc.so.6", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1"}
    assert list(bundle.glob("lib/*verbs*")) == []
    words = [sys.executable, "-c", "import unstick; print(unstick.__file__)"]
    found = subprocess.check_output(words, env={"PYTHONPATH": bundle / "python"}, text=True)
    assert found.startswith(str(bundle))


def test_every_check_runs_on_the_cpu_even_after_one_has_failed(bundle):
    vectors = bundle / "checks/data/digest-vectors.json"
    vectors.write_text(vectors.read_text().replace('"digest": "0', '"digest": "1'))
    result = run(bundle, "--device", "cpu")
    failed = [line for line in result.stdout.splitlines() if " FAILED " in line]
    assert [line.split("  ")[0] for line in failed] == ["bits: the digest vectors"], result.stdout
    assert "cpu: 21 ok, 4 skipped, 1 FAILED" in result.stdout
    assert result.returncode == 1
    (archive,) = (bundle.parent / "logs").iterdir()
    with tarfile.open(archive) as logs:
        assert b"the digest vectors" in logs.extractfile("logs/table.txt").read()
        assert b"AssertionError" in logs.extractfile("logs/bits.log").read()
