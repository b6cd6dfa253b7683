"""`cmake --install`, as an outside project sees it."""

import os
import shutil
import subprocess

from support.sidecar import ROOT


def cmake(*words):
    result = subprocess.run(["cmake", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_outside_project_publishes_and_loads(tmp_path, monkeypatch, serve):
    cmake("--install", ROOT / "build", "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert os.listdir(prefix / "include") == ["unstick"]
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), file

    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "project")
    (project / "base").mkdir()
    (project / "base/status.h").write_text("#error the project's own header was taken for ours\n")
    build = project / "build"
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_INCLUDE_CURRENT_DIR=ON"]
    cmake("-S", project, "-B", build, "-G", "Ninja", *flags)
    cmake("--build", build)

    monkeypatch.setattr("support.sidecar.EXECUTABLE", prefix / "bin/unstick")
    monkeypatch.setenv("UNSTICK_ADDRESS", serve().address)
    assert subprocess.check_output(build / "publish_and_load") == b"holding version 1, of step 7\n"
