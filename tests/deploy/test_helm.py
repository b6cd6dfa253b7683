"""The chart: by Helm, by a real API server, and with its pods' commands on the real executable."""

import json
import sys

import pytest
import yaml

from support.containers import (
    DEPLOY,
    WORKLOAD,
    leaked,
    make_secrets,
    on_the_double,
    require,
    tool,
    try_tool,
)
from support.sidecar import ROOT

CHART = DEPLOY / "helm/unstick"
EXAMPLE = f"--values={DEPLOY}/helm/example.yaml"
MODES = {
    "container": [],
    "claim": ["--set=sidecars.gpuSharing=claim"],
    "cpu": ["--set=workloads.trainer.gpus=0,workloads.engine.gpus=0"],
}

# As the kubelet does it: to the pod's address, with no token and no check of the certificate.
HTTP_PROBE = """import ssl, sys, urllib.request
urllib.request.urlopen(sys.argv[1], timeout=5, context=ssl._create_unverified_context())"""


def render(*flags, values=None):
    words = ["helm", "template", "unstick", CHART, EXAMPLE, "--values=-", *flags]
    documents = yaml.safe_load_all(tool(*words, input=json.dumps(values or {})))
    return {(one["kind"], one["metadata"]["name"]): one for one in documents if one}


def test_lint():
    tool("helm", "lint", "--strict", CHART)
    tool("helm", "lint", "--strict", CHART, EXAMPLE)
    release = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'"{release}"' in (ROOT / "common/base/release.h").read_text()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("coordinator.replicas=2", "replicas"),
        ("sidecars.gpuSharing=all", "gpuSharing"),
        ("coordinator.settings.insecure=true", "settings cannot have insecure"),
        ("workloads.engine.gpus=0", "cannot link"),
        ("workloads.engine.container.command=null", "needs a command"),
        # Either would open NCCL's ports.
        ("workloads.engine.ingress[0].ports=null", "ports"),
        ("workloads.engine.ingress[0].ports[0].endPort=65535", "endPort"),
    ],
)
def test_bad_values_are_refused(setting, cause):
    result = try_tool("helm", "template", "unstick", CHART, EXAMPLE, f"--set={setting}")
    assert result.returncode != 0
    assert cause in result.stderr


def template_of(objects, name):
    one = objects.get(("StatefulSet", f"unstick-{name}")) or objects["Job", f"unstick-{name}"]
    return one["spec"]["template"]


def admits(objects, source, target, port):
    """Kubernetes' rule for ingress, between the labels of two pods of one namespace."""

    def selects(spec, labels):
        return (
            "podSelector" in spec and spec["podSelector"]["matchLabels"].items() <= labels.items()
        )

    policies = [one["spec"] for (kind, _), one in objects.items() if kind == "NetworkPolicy"]
    policies = [policy for policy in policies if selects(policy, target)]
    return not policies or any(
        (not rule.get("from") or any(selects(peer, source) for peer in rule["from"]))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for policy in policies
        for rule in policy["ingress"]
    )


def test_only_members_reach_the_ports_of_nccl_and_gloo():
    objects = render(values={"networkPolicy": {"monitoring": []}})
    pods = {
        name: template_of(objects, name)["metadata"]["labels"]
        for name in ("coordinator", "trainer", "engine")
    }
    others = {"router": {"app": "my-router"}, "stranger": {"unstick/member-of": "another"}}
    ports = {7316, 7317, 8000, 45678}
    open_ports = {
        (source, target): found
        for source, labels in (pods | others).items()
        for target in pods.keys() - {source}
        if (found := {port for port in ports if admits(objects, labels, pods[target], port)})
    }
    assert open_ports == {
        ("trainer", "engine"): ports,
        ("engine", "trainer"): ports,
        ("trainer", "coordinator"): {7316},
        ("engine", "coordinator"): {7316},
        ("coordinator", "trainer"): ports,
        ("coordinator", "engine"): ports,
        ("router", "engine"): {8000},
    }


def test_sidecars_are_where_the_gpus_are():
    pod = template_of(render(), "trainer")["spec"]
    assert "initContainers" not in pod
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 8}}

    objects = render(*MODES["claim"])
    pod = template_of(objects, "trainer")["spec"]
    (claim,) = pod["resourceClaims"]
    asked = objects["ResourceClaimTemplate", claim["resourceClaimTemplateName"]]["spec"]["spec"]
    assert asked["devices"]["requests"][0]["exactly"]["count"] == 8
    for container in (pod["initContainers"][0], pod["containers"][0]):
        assert container["resources"]["claims"] == [{"name": claim["name"]}]


def test_a_real_api_server_takes_it_as_restricted(site):
    require("etcd", "kube-apiserver", "kubectl", "helm")
    secrets = make_secrets(site.folder / "secrets", "control")
    token = (secrets / "admin.token").read_text().strip()
    (secrets / "users").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": "https://control:6443", "certificate-authority": f"{secrets}/ca.crt"}
    config = {
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": {"token": token}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (secrets / "config").write_text(json.dumps(config))
    host = site.add_host("control")
    site.start(host, ["etcd", "--data-dir=/var/lib/etcd"])
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": host[0],
        "service-cluster-ip-range": "198.51.100.0/24",
        "tls-cert-file": secrets / "tls.crt",
        "tls-private-key-file": secrets / "tls.key",
        "token-auth-file": secrets / "users",
        "service-account-issuer": "https://control",
        "service-account-key-file": secrets / "tls.crt",
        "service-account-signing-key-file": secrets / "tls.key",
    }
    server = site.start(
        host,
        ["kube-apiserver", *(f"--{flag}={value}" for flag, value in flags.items())],
        env={"KUBECONFIG": secrets / "config", "HOME": "/run"},
    )
    server.await_log("Serving securely")
    label = ["kubectl", "label", "namespace", "default"]
    label.append("pod-security.kubernetes.io/warn=restricted")
    server.await_success(*label)

    def create(objects):
        words = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-"]
        text = yaml.safe_dump_all(objects.values())
        return server.try_run(*words, "--warnings-as-errors", input=text)

    for flags in MODES.values():
        result = create(render(*flags))
        assert result.returncode == 0, result.stderr
    assert "unknown field" in create(render("--set=coordinator.pod.misspelt=1")).stderr
    assert "runAsNonRoot" in create(render("--set=workloads.engine.uid=0")).stderr
    assert "STATUS: deployed" in server.run("helm", "install", "unstick", CHART, EXAMPLE)


class Pod:
    """Does what the kubelet would, for the parts of a pod's spec that the chart uses."""

    def __init__(self, site, objects, secrets, name, *aliases, env=None):
        self._site, self._env = site, env or {}
        self.spec = template_of(objects, name)["spec"]
        self._host = site.add_host(f"unstick-{name}-0", *aliases)
        self._volumes = {"state": site.new_folder(0o2775)}
        for volume in self.spec["volumes"]:
            folder = self._volumes[volume["name"]] = site.new_folder(0o2777)
            if "configMap" in volume:
                for key, text in objects["ConfigMap", volume["configMap"]["name"]]["data"].items():
                    (folder / key).write_text(text)
            for source in volume.get("projected", {}).get("sources", []):
                for item in source["secret"]["items"]:
                    (folder / item["path"]).write_bytes((secrets / item["key"]).read_bytes())
                    (folder / item["path"]).chmod(volume["projected"]["defaultMode"])

    def start(self):
        specs = self.spec.get("initContainers", []) + self.spec["containers"]
        self.containers = [self._start(spec) for spec in specs]
        return self.containers[-1]

    def _start(self, spec):
        container = self._site.start(
            self._host,
            [word.replace("$$", "$") for word in spec["command"] + spec.get("args", [])],
            mounts={
                one["mountPath"]: (self._volumes[one["name"]], one.get("readOnly", False))
                for one in spec["volumeMounts"]
            },
            env=self._env | {one["name"]: one["value"] for one in spec["env"]},
            uid=self.spec["securityContext"]["runAsUser"],
            read_only=spec["securityContext"].get("readOnlyRootFilesystem", False),
        )
        if "startupProbe" in spec:
            container.await_success(*self._probe(spec, spec["startupProbe"]))
        for kind in {"livenessProbe", "readinessProbe"} & spec.keys():
            container.run(*self._probe(spec, spec[kind]))
        return container

    def _probe(self, spec, probe):
        if "exec" in probe:
            return probe["exec"]["command"]
        get = probe["httpGet"]
        (port,) = (one["containerPort"] for one in spec["ports"] if one["name"] == get["port"])
        url = f"{get['scheme'].lower()}://{self._host[0]}:{port}{get['path']}"
        return [sys.executable, "-S", "-c", HTTP_PROBE, url]


def running(*actions):
    return {"container": {"command": WORKLOAD, "args": list(actions), "volumeMounts": []}}


@pytest.mark.parametrize("mode", MODES)
def test_the_pods_start_and_carry_a_version(site, request, mode):
    gpus = [{}, {}]
    if mode != "cpu":
        gpus = [on_the_double(request) | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in "01"]
    secrets = make_secrets(site.folder / "secrets", "unstick-coordinator")
    name = 'a "b" \\ <c> $(HOME)'
    engine = {"url": "http://unstick-engine-0:8000", "name": name, "timeout": 5, "skip": [r"^a\."]}
    values = {
        "coordinator": {"settings": {"sample-every": 1000000}, "engines": [engine]},
        "sidecars": {"settings": {"memory-budget": "3GiB", "chunk-size": 4096}},
        "workloads": {"trainer": running("publish", "stay"), "engine": running("load")},
    }
    objects = render(*MODES[mode], values=values)
    head = Pod(site, objects, secrets, "coordinator", "unstick-coordinator")
    trainer = Pod(site, objects, secrets, "trainer", env=gpus[0])
    engine = Pod(site, objects, secrets, "engine", env=gpus[1])

    coordinator = head.start()
    trainer.start().await_log("staying")
    assert engine.start().wait() == 0, engine.containers[-1].log()

    status = json.loads(coordinator.run("unstick", "status", "--json"))
    device = "cpu" if mode == "cpu" else "cuda:0"
    members = {one["sidecar"]["name"]: one["sidecar"] for one in status["members"]}
    assert members.keys() == {f"unstick-engine-0/{device}", f"unstick-trainer-0/{device}"}
    assert members[f"unstick-trainer-0/{device}"]["memory_budget"] == 3 << 30
    engines = json.loads(coordinator.run("unstick", "engines", "list", "--json"))
    assert [one["name"] for one in engines] == [name]
    lines = coordinator.command_lines() + trainer.containers[0].command_lines()

    # With the coordinator away, no probe may harm a trainer. Its next pod has the ledger.
    assert coordinator.stop() == 0
    for spec in trainer.spec.get("initContainers", []):
        assert "readinessProbe" not in spec
        trainer.containers[0].run(*spec["livenessProbe"]["exec"]["command"])
    assert json.loads(head.start().run("unstick", "versions", "--json"))[0]["step"] == 7

    assert trainer.containers[-1].stop() == 42
    assert not leaked(secrets, *site.logs(), *lines)


def test_a_container_whose_sidecars_cannot_start_fails_with_the_cause(site):
    secrets = make_secrets(site.folder / "secrets", "unstick-coordinator")
    objects = render(values={"workloads": {"trainer": running("stay")}})
    trainer = Pod(site, objects, secrets, "trainer", env={"CUDA_VISIBLE_DEVICES": ""}).start()
    assert trainer.wait() == 1
    assert "needs a GPU" in trainer.log()
    assert "staying" not in trainer.log()
