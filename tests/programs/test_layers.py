"""tools/check-layers, which `make lint` runs on the real tree."""

import subprocess

import pytest

from support.sidecar import ROOT


@pytest.mark.parametrize(
    ("path", "included", "complaint"),
    [
        ("bridge/disk/a.cc", "model/layout.h", None),
        ("common/figures/a.h", "unstick/v1/stats.pb.h", None),
        ("clients/cli/a.cc", "bridge/server/server.h", "not in a layer below clients/"),
        ("common/model/a.h", "unstick/v1/model.pb.h", "not in a layer below common/model/"),
        ("kernels/cuda/a.cu", "base/status.h", "not in a layer below kernels/"),
        ("bridge/a.cc", "../clients/cpp/tensor.h", "not in a layer below bridge/"),
        ("common/new/a.cc", "base/status.h", "is in no layer"),
    ],
)
def test_an_include_may_only_point_down(tmp_path, path, included, complaint):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(f'#include "{included}"\n')
    command = [ROOT / "tools/check-layers", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (complaint is not None), result.stderr
    assert (complaint or "") in result.stderr
