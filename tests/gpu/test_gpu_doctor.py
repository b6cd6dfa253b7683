"""`unstick doctor --gpu` on machines that are ready, and on those that are not."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.gpu import LIBRARY
from support.sidecar import fails, run


@pytest.fixture
def doctor(double, tmp_path):
    def examine(*words, **variables):
        machine = {"CUDA_VISIBLE_DEVICES": "0,1", "SYSFS_PATH": str(tmp_path)}
        result = run("doctor", "--gpu", "--json", *words, env=os.environ | machine | variables)
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["ready"] else 3)
        failures = [one for one in report["checks"] if one["verdict"] == "failed"]
        assert report["ready"] == (failures == [])
        assert all(one["fix"] for one in failures)
        return {one["check"]: one for one in reversed(report["checks"])} | {
            "ready": report["ready"]
        }

    return examine


def add_port(root, device, state="4: ACTIVE"):
    port = root / "class/infiniband" / device / "ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")


def test_a_ready_machine(doctor, tmp_path):
    add_port(tmp_path, "mlx5_0")
    found = doctor(GPU_DOUBLE_INFINIBAND="mlx5_0:1")
    assert found.pop("ready")
    assert found.pop("bandwidth")["figures"]["round_bytes_per_second"] > 0
    checks = {"driver", "card", "compute mode", "MIG", "MPS", "kernels", "peer access"}
    assert {name: one["verdict"] for name, one in found.items()} == dict.fromkeys(
        checks | {"NCCL", "network"}, "ok"
    )
    assert found["NCCL"]["figures"]["path"] == str(LIBRARY)
    assert found["network"]["seen"] == "NCCL uses IB: [0]mlx5_0:1/IB"
    assert found["peer access"]["seen"] == "each GPU has read every other's memory"


@pytest.mark.parametrize(
    ("variables", "fault", "check", "seen", "fix"),
    [
        ({"UNSTICK_CUDA_DRIVER": "/missing"}, None, "driver", "no NVIDIA driver", "--gpus"),
        ({"CUDA_VISIBLE_DEVICES": ""}, None, "driver", "no CUDA-capable", "CUDA_VISIBLE_DEVICES"),
        ({}, ("cuInit", 803), "driver", "CUDA error 803", "nvidia-smi"),
        ({"GPU_DOUBLE_DRIVER_VERSION": "11080"}, None, "driver", "CUDA 11.8 at most", "update the"),
        ({"GPU_DOUBLE_OLD": "1"}, None, "card", "is sm_70", "newer GPU"),
        ({"GPU_DOUBLE_COMPUTE_MODE": "3"}, None, "compute mode", "EXCLUSIVE", "-c DEFAULT"),
        ({"GPU_DOUBLE_MEBIBYTES": "100"}, None, "kernels", "out of memory", "free some"),
        ({}, ("cuLaunchKernel", "corrupt always"), "kernels", "self-check", "do not use"),
        ({}, ("cuMemImportFromShareableHandle", 1), "peer access", "cannot read", "--within-host"),
        ({}, ("ncclCommInitRankConfig", 1), "NCCL", "NCCL error 1", "--nccl"),
    ],
)
def test_each_failure_names_its_fix(double, doctor, variables, fault, check, seen, fix):
    if fault:
        double.script(*fault)
    found = doctor(**variables)[check]
    assert (found["verdict"], seen in found["seen"], fix in found["fix"]) == ("failed", True, True)


@pytest.mark.parametrize(
    ("variables", "check"),
    [
        ({"GPU_DOUBLE_MIG": "1"}, "MIG"),
        ({"GPU_DOUBLE_MPS": "1", "GPU_DOUBLE_COMPUTE_MODE": "3"}, "MPS"),
        ({"GPU_DOUBLE_PEERS": "0"}, "peer access"),
        ({"UNSTICK_NCCL": "/missing"}, "NCCL"),
        ({}, "network"),
    ],
)
def test_what_only_limits_a_machine_is_a_note(doctor, variables, check):
    found = doctor(**variables)
    assert (found["ready"], found[check]["verdict"]) == (True, "note")


def test_infiniband_that_nccl_does_not_use_is_a_failure(doctor, tmp_path):
    add_port(tmp_path, "mlx5_0", "1: DOWN")
    assert doctor()["ready"]
    add_port(tmp_path, "mlx5_1")
    found = doctor()["network"]
    assert found["seen"] == "NCCL would use TCP, and leave these ports unused: mlx5_1:1"
    assert "ibverbs-providers" in found["fix"]
    assert doctor(NCCL_IB_DISABLE="1")["network"]["fix"] == "unset or correct NCCL_IB_DISABLE=1"


def test_a_driver_that_hangs_does_not_hang_the_doctor(double, doctor):
    double.script("cuInit", "hang")
    assert "no further after 0.5 s" in doctor("--timeout", "0.5")["driver"]["seen"]


def test_what_a_checkpoint_costs(double, doctor, tmp_path):
    path, mib = tmp_path / "model.safetensors", 1 << 20
    save_file({"w": np.zeros(32 * mib, np.float16), "ids": np.zeros(mib, np.int32)}, path)
    figures = doctor(path)["checkpoint"]["figures"]
    assert (figures["served_bytes"], figures["ranks"]) == (68 * mib, 2)
    assert figures["usual_bytes"] == (2 * 34 + 68 + 400) * mib
    double.fill(1, leaving=400 + 150)
    assert doctor(path)["ready"]
    assert "--chunk-size 8MiB" in doctor(path, "--ranks", "1")["checkpoint"]["fix"]
    assert doctor(path, "--ranks", "1", UNSTICK_CHUNK_SIZE="8MiB")["ready"]
    assert doctor(path, "--ranks", "1", "--hold", "host")["ready"]
    assert doctor(path, UNSTICK_CUDA_DRIVER="/missing")["checkpoint"]["figures"]["ranks"] == 1


def test_a_checkpoint_is_held_to_the_sidecars_budget(doctor, tmp_path):
    save_file({"w": np.zeros(64 << 20, np.float16)}, path := tmp_path / "model.safetensors")
    found = doctor(path, "--ranks", "1", GPU_DOUBLE_MEBIBYTES="1000")["checkpoint"]
    assert "sets 896.0 MiB aside" in found["seen"]
    assert "--hold host" in found["fix"]


def test_the_text_and_the_flags(monkeypatch):
    monkeypatch.setenv("UNSTICK_CUDA_DRIVER", "/missing")
    result = run("doctor", "--gpu")
    assert result.stdout.startswith("FAILED driver ")
    assert result.stdout.endswith("This machine is not ready: 1 check failed.\n")
    assert "--lr does not go with --gpu" in fails("doctor", "--gpu", "a", "--lr", "1e-6")
    assert "--ranks needs a checkpoint" in fails("doctor", "--gpu", "--ranks", "2")
    assert "--nccl needs --gpu" in fails("doctor", "--nccl", "libnccl.so.2")
    assert "/missing" in fails("doctor", "--gpu", "/missing")
