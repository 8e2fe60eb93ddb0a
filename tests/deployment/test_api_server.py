"""The manifests against a real kube-apiserver. There is no kubelet or controller, so nothing is ever run."""

import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import yaml

from service.processes.placement import Placement, read_placement
from service.settings import Settings
from tests.deployment.dashboard import DASHBOARD
from tests.deployment.manifests import (
    COMPONENTS,
    GROUP_COMPONENT,
    GROUP_OVERLAY,
    OVERLAYS,
    container_of,
    environment,
    free_ports,
    installed,
    plain_values,
    pod_of,
    read,
    render,
    the,
)
from tests.running import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against an API server on loopback that has the base's Namespace and the operators' schemas."""
    folder, programs, crds = tmp_path_factory.mktemp("cluster"), installed("kubernetes/bin"), installed("crds")
    port, etcd_port, peer_port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    authority, token = trustme.CA(), secrets.token_hex()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    commands = {
        "etcd": f"""--data-dir=etcd-data --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}""",
        "kube-apiserver": f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
            --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-account-issuer=https://127.0.0.1:{port}
            --service-account-key-file=key.pem --service-account-signing-key-file=key.pem""",
    }
    # Its own empty kubeconfig keeps kubectl away from any cluster that the developer has.
    connection = f"""--kubeconfig=kubeconfig --cache-dir=cache --server=https://127.0.0.1:{port}
        --certificate-authority=ca.pem --token={token}"""

    def kubectl(*arguments, objects=()):
        command = [programs / "kubectl", *connection.split(), *arguments]
        return subprocess.run(command, input=yaml.safe_dump_all(objects), cwd=folder, capture_output=True, text=True)

    def ready():
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-4000:]
        return kubectl("get", "--raw=/readyz").returncode == 0

    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for name, flags in commands.items():
            process = subprocess.Popen([programs / name, *flags.split()], cwd=folder, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        eventually(ready, "the API server")
        # A dry run stores no Namespace, and it is the stored one whose labels Pod Security reads.
        accepted(kubectl("create", "-f", "-", objects=[read("base/namespace.yaml")]))
        # In a cluster, a controller makes this.
        accepted(kubectl("create", "serviceaccount", "default", "--namespace=stopline"))
        assert kubectl("create", "-f", crds).returncode == 0
        assert kubectl("create", "-f", installed("leaderworkersets.yaml")).returncode == 0
        # This fails, and does not wait, for a schema that has no conditions yet.
        eventually(lambda: not kubectl("wait", "--for=condition=Established", "crd", "--all").returncode, "the schemas")
        yield kubectl


def accepted(done):
    assert (done.returncode, done.stderr) == (0, "")


def dry_run(kubectl, objects):
    flags = ["--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return kubectl("apply", *flags, "-f", "-", objects=objects)


def settings_of(objects):
    return the("ConfigMap", [item for item in objects if item["metadata"]["name"] != "stopline-dashboard"])


def pod_from(deployment):
    template = deployment["spec"]["template"]
    metadata = template["metadata"] | {"name": "stopline-0", "namespace": deployment["metadata"]["namespace"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("components", [[], *([name] for name in COMPONENTS), COMPONENTS], ids="+".join)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_takes_the_manifests_and_their_pod(kubectl, tmp_path, overlay, components):
    objects = render(tmp_path, overlay, components)
    deployment, settings = the("Deployment", objects), settings_of(objects)
    accepted(dry_run(kubectl, [*objects, pod_from(deployment)]))

    container = container_of(deployment)
    assert container["envFrom"] == [{"configMapRef": {"name": settings["metadata"]["name"]}}]
    assert settings["data"] | plain_values(container) == environment(overlay, components)
    assert ("replicas" in deployment["spec"]) == ("autoscaling" not in components)


@pytest.mark.parametrize("setting", ["allowPrivilegeEscalation", "capabilities", "runAsNonRoot", "seccompProfile"])
def test_a_pod_that_meets_only_the_baseline_level_is_refused(kubectl, tmp_path, setting):
    deployment = the("Deployment", render(tmp_path, "cpu", []))
    for holder in (pod_of(deployment), container_of(deployment)):
        holder["securityContext"].pop(setting, None)
    assert 'forbidden: violates PodSecurity "restricted' in dry_run(kubectl, [pod_from(deployment)]).stderr
    warned = dry_run(kubectl, [deployment])
    assert warned.returncode
    assert 'would violate PodSecurity "restricted' in warned.stderr


@pytest.mark.parametrize("kind", ["Deployment", "ServiceMonitor", "PrometheusRule", "HorizontalPodAutoscaler"])
def test_an_unknown_field_is_refused(kubectl, tmp_path, kind):
    item = the(kind, render(tmp_path, "cpu", COMPONENTS))
    item["spec"]["misspelt"] = 1
    done = dry_run(kubectl, [item])
    assert done.returncode
    assert "misspelt" in done.stderr


def test_a_bad_value_in_a_custom_resource_is_refused(kubectl, tmp_path):
    monitor = the("ServiceMonitor", render(tmp_path, "cpu", COMPONENTS))
    monitor["spec"]["endpoints"][0]["interval"] = "often"
    assert "spec.endpoints[0].interval" in dry_run(kubectl, [monitor]).stderr


def test_every_selector_and_port_name_finds_its_target(tmp_path):
    # The API server checks each object alone.
    objects = render(tmp_path, "cpu", COMPONENTS)
    deployment, policy, monitor = (the(kind, objects) for kind in ("Deployment", "NetworkPolicy", "ServiceMonitor"))
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    ports = {port["name"] for port in container_of(deployment)["ports"]}
    services = [item for item in objects if item["kind"] == "Service"]
    for service in services:
        assert service["spec"]["selector"] == labels
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= ports
    assert the("PodDisruptionBudget", objects)["spec"]["selector"]["matchLabels"] == labels
    assert policy["spec"]["podSelector"]["matchLabels"] == labels
    assert {port["port"] for rule in policy["spec"]["ingress"] for port in rule["ports"]} == ports

    wanted = monitor["spec"]["selector"]["matchLabels"]
    [scraped] = (service for service in services if wanted.items() <= service["metadata"]["labels"].items())
    assert monitor["spec"]["endpoints"][0]["port"] in {port["name"] for port in scraped["spec"]["ports"]}
    assert scraped["metadata"]["labels"][monitor["spec"]["jobLabel"]] == "stopline"


def test_the_dashboard_is_in_a_config_map_that_grafanas_sidecar_reads(tmp_path):
    objects = render(tmp_path, "cpu", ["dashboard"])
    [found] = (item for item in objects if item["metadata"].get("labels", {}).get("grafana_dashboard") == "1")
    assert (found["kind"], found["metadata"]["namespace"]) == ("ConfigMap", "stopline")
    assert {name: json.loads(text) for name, text in found["data"].items()} == {"stopline.json": DASHBOARD}


def as_deployment(group):
    return group | {"spec": {"template": group["spec"]["leaderWorkerTemplate"]["workerTemplate"]}}


@pytest.mark.parametrize(
    ("overlay", "components"), [(GROUP_OVERLAY, []), *((name, [*COMPONENTS, GROUP_COMPONENT]) for name in OVERLAYS)]
)
def test_the_api_server_takes_a_group_and_its_pods(kubectl, tmp_path, overlay, components):
    objects = render(tmp_path, overlay, components)
    group = the("LeaderWorkerSet", objects)
    accepted(dry_run(kubectl, [*objects, pod_from(as_deployment(group))]))

    name, container = group["metadata"]["name"], container_of(as_deployment(group))
    assert container["envFrom"] == [{"configMapRef": {"name": settings_of(objects)["metadata"]["name"]}}]
    assert ("STOPLINE_TLS_CERT" in plain_values(container)) == ("tls" in components)
    for item in objects:
        assert item["kind"] != "Deployment"
        if item["kind"] == "Service":
            assert item["metadata"]["name"] != name
            assert item["spec"]["selector"]["leaderworkerset.sigs.k8s.io/worker-index"] == "0"
        if item["kind"] == "HorizontalPodAutoscaler":
            assert item["spec"]["scaleTargetRef"] == {"name": name} | {
                key: group[key] for key in ("apiVersion", "kind")
            }
        if item["metadata"]["name"] == "stopline-ranks":
            assert item["spec"]["podSelector"]["matchLabels"] == {"leaderworkerset.sigs.k8s.io/name": name}

    group["spec"]["leaderWorkerTemplate"]["restartPolicy"] = "Sometimes"
    assert "restartPolicy" in dry_run(kubectl, [group]).stderr


def test_the_controllers_variables_place_each_pod_as_a_rank(tmp_path):
    group = the("LeaderWorkerSet", render(tmp_path, GROUP_OVERLAY, []))
    given = {"$(LWS_GROUP_SIZE)": "2", "$(LWS_WORKER_INDEX)": "1", "$(LWS_LEADER_ADDRESS)": "leader.example"}
    variables = {name: given.get(text, text) for name, text in plain_values(container_of(as_deployment(group))).items()}
    settings = Settings(tensor_parallel=int(variables["STOPLINE_TENSOR_PARALLEL"]))
    assert read_placement(settings, variables) == Placement(1, 2, 0, "leader.example", 29500)
