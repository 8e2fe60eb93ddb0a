"""The manifests as data, and the tools that `make deployment-tools` installs."""

import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
TOOLS = ROOT / ".tools"
# These two make a LeaderWorkerSet, and all the others a Deployment.
GROUP_OVERLAY, GROUP_COMPONENT = "gpu-group", "leader-worker-set"
OVERLAYS = sorted({folder.name for folder in (K8S / "overlays").iterdir()} - {GROUP_OVERLAY})
COMPONENTS = sorted({folder.name for folder in (K8S / "components").iterdir()} - {GROUP_COMPONENT})


def read(path):
    return yaml.safe_load((K8S / path).read_text())


def installed(path):
    if not (TOOLS / path).exists():
        pytest.fail(f"{TOOLS.name}/{path} is missing: run `make deployment-tools`", pytrace=False)
    return TOOLS / path


def render(folder, overlay, components):
    """The objects that kustomize makes of an overlay and components, joined as docs/kubernetes.md joins them."""
    k8s = os.path.relpath(K8S, folder.resolve())
    kustomization = {
        "namespace": "stopline",
        "resources": [f"{k8s}/overlays/{overlay}"],
        "components": [f"{k8s}/components/{name}" for name in components],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    done = subprocess.run([installed("kubernetes/bin/kubectl"), "kustomize", folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def the(kind, objects):
    [found] = (item for item in objects if item["kind"] == kind)
    return found


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def container_of(deployment):
    [container] = pod_of(deployment)["containers"]
    return container


def plain_values(container):
    return {entry["name"]: entry["value"] for entry in container.get("env", ()) if "value" in entry}


def environment(overlay, components=()):
    """The container's variables, worked out without kustomize. A slow test holds this to kustomize's answer."""
    variables = {}
    for layer in ("base", f"overlays/{overlay}"):
        [generator] = read(f"{layer}/kustomization.yaml")["configMapGenerator"]
        variables |= dict(literal.split("=", 1) for literal in generator["literals"])
    for layer in ("base", f"overlays/{overlay}", *(f"components/{name}" for name in components)):
        if (K8S / layer / "deployment.yaml").exists():
            variables |= plain_values(container_of(read(f"{layer}/deployment.yaml")))
    return variables


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
