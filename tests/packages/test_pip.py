"""Each way to install with pip, into a new environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest
import torch

from support import contract, gpu
from support.sidecar import ROOT, eventually
from support.weights import fetch, masters, publish, same

pytestmark = pytest.mark.timeout(3600)  # Without ccache's help, everything is compiled.
# They share build-wheel/, so one worker runs them all.
in_the_checkout = pytest.mark.xdist_group("checkout")

RELEASE = re.search(r'kRelease\[\] = "(.+)"', (ROOT / "common/base/release.h").read_text())[1]
README_EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[-1]
# The manylinux standard leaves zlib to the system too.
RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z))\.so.*")


def succeeds(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder / "new environment"
        venv.create(self.folder, symlinks=True)
        self.interpreter = self.folder / "bin/python"
        self.command = self.folder / "bin/unstick"
        (self.site,) = self.folder.glob("lib/*/site-packages")
        self.package = self.site / "unstick"
        self.pip = [sys.executable, "-m", "pip", "--python", self.interpreter]

    def install(self, *words, **options):
        succeeds(*self.pip, "install", "--no-compile", *words, **options)

    def borrow_torch(self):
        """With all else that is beside it. Our own packages come first on the path."""
        (self.site / "borrowed.pth").write_text(f"{Path(torch.__file__).parents[1]}\n")

    def doctor(self, *prefix, **options):
        words = [*prefix, self.command, "doctor", "--gpu", "--json"]
        report = json.loads(subprocess.run(words, stdout=subprocess.PIPE, **options).stdout)
        return {one["check"]: one for one in report["checks"]}

    def python(self, code, **variables):
        """Not activated, and with nothing on PATH."""
        variables = os.environ | {"PATH": "/nowhere"} | variables
        return succeeds(self.interpreter, "-c", code, cwd=self.folder, env=variables)


@pytest.fixture(scope="module", autouse=True)
def _no_checkout_on_the_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if given := os.environ.get("UNSTICK_TEST_WHEEL"):
        return Path(given).resolve()
    folder = tmp_path_factory.mktemp("dist")
    succeeds(ROOT / "tools/make-wheel", folder)
    (made,) = folder.iterdir()
    return made


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(wheel)
    environment.python("import unstick")  # The declared dependencies are enough.
    environment.borrow_torch()
    return environment


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    tools = Environment(folder)
    tools.install("scikit-build-core")
    code = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    succeeds(tools.interpreter, "-c", code, folder, cwd=ROOT)
    return folder / f"unstick-{RELEASE}.tar.gz"


@pytest.fixture
def use(monkeypatch):
    """Has `serve` start an environment's command."""
    return lambda environment: monkeypatch.setattr(
        "support.sidecar.EXECUTABLE", environment.command
    )


def check_the_readmes_example(environment, sidecar):
    assert succeeds(environment.command, "--version") == f"unstick {RELEASE}\n"
    output = environment.python(
        f"{README_EXAMPLE}\nprint(unstick.__file__)", UNSTICK_ADDRESS=sidecar.address
    )
    assert output.splitlines()[-1] == str(environment.package / "__init__.py")
    subscribers = sidecar.run_status()["subscribers"]
    assert {one["verification"] for one in subscribers} == {"read-back"}


@in_the_checkout
def test_the_wheel_runs_the_readmes_example(from_wheel, use, serve):
    use(from_wheel)
    check_the_readmes_example(from_wheel, serve())


@in_the_checkout
def test_the_wheel_is_for_any_python_and_has_the_plugins(wheel, from_wheel):
    assert re.fullmatch(rf"unstick-{RELEASE}-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
    points = (from_wheel.site / f"unstick-{RELEASE}.dist-info/entry_points.txt").read_text()
    assert "[vllm.general_plugins]" in points
    assert "[sglang.srt.plugins]" in points


@in_the_checkout
def test_the_wheel_brings_its_libraries(from_wheel):
    for binary in ("bin/unstick", "libunstick_kernels_c.so"):
        listed = re.findall(r"(\S+) => (.*)", succeeds("ldd", from_wheel.package / binary))
        inside = {name for name, path in listed if path.startswith(str(from_wheel.site))}
        assert any(name.startswith("libhwy") for name in inside)
        assert [name for name, _ in listed if name not in inside and not RUNTIME.match(name)] == []


@in_the_checkout
def test_the_wheel_leaves_infiniband_to_the_system(from_wheel):
    assert "libibverbs" not in succeeds("ldd", from_wheel.package / "bin/unstick")
    libraries = list((from_wheel.site / "unstick.libs").iterdir())
    assert [path.name for path in libraries if "gloo" in path.name]
    assert [path.name for path in libraries if "verbs" in path.name] == []


@pytest.fixture
def gpu_machine(wheel, tmp_path, short_path):
    """An environment, the double's folder, and a prefix for commands that sets no variable.

    The double lies among the system's libraries as the driver, and where pip puts NCCL.
    """
    if not gpu.LIBRARY.exists():
        pytest.skip("the GPU double is built only with the CUDA toolkit and nccl.h")
    driver, system = short_path / "driver", f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    driver.mkdir()
    (driver / "libcuda.so.1").symlink_to(double := shutil.copy(gpu.LIBRARY, short_path))
    mount = f'mount -t overlay overlay -o lowerdir={driver}:{system} {system} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot lay a folder over the system's libraries")
    environment = Environment(tmp_path)
    environment.install(wheel)
    environment.borrow_torch()
    gpu.installed_nccl(environment.site, double)
    return environment, short_path, prefix


@in_the_checkout
def test_the_wheel_runs_the_readmes_example_on_gpus_with_no_variable(gpu_machine, use, serve):
    environment, machine, prefix = gpu_machine
    assert [name for name in os.environ if re.match("UNSTICK_(NCCL|CUDA)|GPU_DOUBLE", name)] == []
    found = environment.doctor(*prefix)
    assert [one for one in found.values() if one["verdict"] == "failed"] == []
    # Only pip's NCCL is the double, which goes by the name under which it was first loaded.
    assert found["NCCL"]["figures"]["path"].endswith("/libcuda.so.1")

    use(environment)
    (machine / "calls").touch()
    host = serve("--within-host", "link", command="host", prefix=prefix)
    members = host.json("status")["members"]
    assert sorted(one["sidecar"]["device"] for one in members) == [f"cuda:{n}" for n in range(4)]
    first, *_, last = (one["addresses"][0] for one in members)
    succeeds(
        *prefix,
        environment.interpreter,
        "-c",
        README_EXAMPLE,
        env=os.environ | {"UNSTICK_ADDRESS": first},
    )
    assert {one["verification"] for one in host.run_status()["subscribers"]} == {"read-back"}
    succeeds(environment.command, "pull", machine / "pulled", "--address", last)
    eventually(lambda: any(one["bytes_received"] for one in host.json("status")["members"]))
    assert {"cuLaunchKernel", "ncclSend"} <= set((machine / "calls").read_text().split())


@in_the_checkout
def test_the_wheels_kernels_load_on_driver_535(gpu_machine):
    if not (shutil.which("micromamba") or "CUDAToolkit_ROOT" in os.environ):
        pytest.skip("without micromamba the wheel is built with whichever CUDA is installed")
    environment, _, prefix = gpu_machine
    found = environment.doctor(*prefix, env=os.environ | {"GPU_DOUBLE_DRIVER_VERSION": "12020"})
    assert found["driver"]["figures"]["build_cuda"].startswith("12.")
    assert found["kernels"]["verdict"] == "ok"


@in_the_checkout
def test_the_wheel_has_a_notice_for_each_library(from_wheel):
    # auditwheel lists the packages that it took libraries from.
    bill = from_wheel.site / f"unstick-{RELEASE}.dist-info/sboms/auditwheel.cdx.json"
    parts = json.loads(bill.read_text())["components"]
    carried = {part["name"] for part in parts} - {"unstick"}
    assert any(name.startswith("libgrpc") for name in carried)
    for name in [*carried, "chart.js", "libcli11-dev", "nlohmann-json3-dev"]:
        assert "copyright" in (from_wheel.package / f"notices/{name}.txt").read_text().lower()


@in_the_checkout
def test_attach_starts_the_wheels_executable(from_wheel):
    output = from_wheel.python("""
import contextlib, os, pathlib, torch, unstick
model = torch.nn.Linear(8, 8)
with unstick.attach(model, torch.optim.SGD(model.parameters())):
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if ["PPid:", str(os.getpid())] in map(str.split, (process / "status").open()):
                print((process / "exe").readlink())
""")
    assert output == f"{from_wheel.package}/bin/unstick\n"


@in_the_checkout
def test_the_wheels_sidecars_start_links(from_wheel, use, serve):
    use(from_wheel)
    head = serve("--within-host", "link")
    member = serve("--join", head.tcp, "--within-host", "link")
    weights = masters(1000)
    publish(head, {"w": weights}, 1)
    assert same(fetch(member)["w"], contract.stochastic(weights, "w", tick=1))
    (link,) = member.children()
    # The command has become the executable, so signals reach that.
    for pid in (link, member.process.pid):
        assert Path(f"/proc/{pid}/exe").readlink() == from_wheel.package / "bin/unstick"


def test_the_git_install_runs_the_readmes_example(tmp_path, use, serve):
    environment = Environment(tmp_path)
    # As on a machine with no toolkit. The wheel covers the other case, and ccache cannot help nvcc.
    no_cuda = os.environ | {"SKBUILD_CMAKE_DEFINE": "UNSTICK_CUDA=OFF"}
    environment.install("--no-deps", "--no-cache-dir", f"git+{ROOT.as_uri()}", env=no_cuda)
    assert "built without the CUDA toolkit" in environment.doctor()["driver"]["seen"]
    environment.borrow_torch()
    use(environment)
    check_the_readmes_example(environment, serve())


@pytest.mark.skipif(
    "UNSTICK_TEST_ALL" not in os.environ,
    reason="the wheel's build goes the same way; tools/test-packages --all runs it",
)
@in_the_checkout
def test_pip_install_dot_runs_the_readmes_example(tmp_path, use, serve):
    built = ROOT / "clients/python/unstick/libunstick_kernels_c.so"
    before = built.stat().st_mtime_ns
    environment = Environment(tmp_path)
    environment.install("--no-deps", ".", cwd=ROOT)
    assert built.stat().st_mtime_ns == before
    environment.borrow_torch()
    use(environment)
    check_the_readmes_example(environment, serve())


def test_the_sdist_has_the_source_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert set(succeeds("git", "ls-files", cwd=ROOT).splitlines()) - packed == set()
    assert [name for name in packed if re.search(r"^build|^\.venv|\.so$|_pb2", name)] == []


def test_missing_packages_are_named_before_anything_is_compiled(sdist, tmp_path):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON"
    result = subprocess.run(
        [*Environment(tmp_path).pip, "install", "--no-deps", sdist],
        env=os.environ | {"CMAKE_ARGS": hidden},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert re.search(r"^ +libhwy-dev libspdlog-dev$", result.stderr, re.MULTILINE), result.stderr
    assert "tools/install-packages build" in result.stderr
    assert "Building CXX" not in result.stderr


def test_an_editable_install_only_adds_to_the_path(tmp_path):
    environment = Environment(tmp_path)
    no_compiler = os.environ | {"CMAKE_EXECUTABLE": "/bin/false", "CXX": "/bin/false"}
    environment.install("--no-deps", "--editable", ROOT, env=no_compiler)
    assert succeeds(environment.command, "--version") == f"unstick {RELEASE}\n"
    where = "import importlib.util; print(importlib.util.find_spec('unstick').origin)"
    assert environment.python(where) == f"{ROOT}/clients/python/unstick/__init__.py\n"
    (tmp_path / "unstick.py").touch()
    assert environment.python(where, PYTHONPATH=str(tmp_path)) == f"{tmp_path}/unstick.py\n"
