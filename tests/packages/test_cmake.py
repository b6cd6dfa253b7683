"""`cmake --install`, as an outside project sees it."""

import os
import shutil
import subprocess

import pytest

from support.sidecar import ROOT

RELEASE = ROOT / "tests/data/release-dfd0c79"


def cmake(*words):
    result = subprocess.run(["cmake", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def prefix(tmp_path):
    cmake("--install", ROOT / "build", "--prefix", tmp_path / "installed")
    return (tmp_path / "installed").rename(tmp_path / "moved")


@pytest.fixture
def build_and_run(prefix, tmp_path, monkeypatch, serve):
    def run(project, *flags):
        build = tmp_path / "build"
        cmake("-S", project, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
        cmake("--build", build)
        monkeypatch.setattr("support.sidecar.EXECUTABLE", prefix / "bin/unstick")
        monkeypatch.setenv("UNSTICK_ADDRESS", serve().address)
        return subprocess.check_output(build / "publish_and_load")

    return run


def test_an_outside_project_publishes_and_loads(prefix, build_and_run, tmp_path):
    assert os.listdir(prefix / "include") == ["unstick"]
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), file

    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "project")
    (project / "base").mkdir()
    (project / "base/status.h").write_text("#error the project's own header was taken for ours\n")
    output = build_and_run(project, "-DCMAKE_INCLUDE_CURRENT_DIR=ON")
    assert output == b"holding version 1, of step 7\n"


def test_the_released_project_builds_and_runs_unchanged(prefix, build_and_run, tmp_path):
    headers = (RELEASE / "headers.txt").read_text().split()
    assert [header for header in headers if not (prefix / "include" / header).is_file()] == []
    project = shutil.copytree(RELEASE / "cpp", tmp_path / "project")
    (project / "publish_and_load.cc.txt").rename(project / "publish_and_load.cc")
    assert build_and_run(project) == b"holding version 1, of step 7\n"
