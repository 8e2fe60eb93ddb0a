"""The real server, started as the Deployment would start it, less the container."""

import contextlib
import os
import signal
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.deployment.manifests import container_of, environment, free_ports, read
from tests.running import STOPLINE, eventually

CONTAINER = container_of(read("base/deployment.yaml"))


class Pod:
    def __init__(self, process, ports, log_path):
        self.process, self.ports, self.log_path = process, ports, log_path

    def get(self, port, path, timeout):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.ports[port]}{path}", timeout=timeout) as response:
            return response.read().decode()

    def probe(self, kind):
        """The HTTP status that a kubelet's probe would get, or None if it would get none."""
        probe = CONTAINER[f"{kind}Probe"]
        try:
            self.get(probe["httpGet"]["port"], probe["httpGet"]["path"], probe["timeoutSeconds"])
        except urllib.error.HTTPError as error:
            error.close()
            return error.code
        except OSError:
            assert self.process.poll() is None, self.log_path.read_text()
            return None
        return 200

    def scrape(self):
        """The samples that the ServiceMonitor would find."""
        [endpoint] = read("components/service-monitor/service-monitor.yaml")["spec"]["endpoints"]
        text = self.get(endpoint["port"], endpoint["path"], timeout=10)
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@contextlib.contextmanager
def running_pod(model, folder, components=(), secrets=None, image_variables=None):
    """Only the host, the ports, the model and the paths differ from the manifest's. `folder` stands for the root."""
    declared = {str(port["containerPort"]): port["name"] for port in CONTAINER["ports"]}
    ports = dict(zip(declared.values(), free_ports(len(declared)), strict=True))
    variables = {}
    for name, value in ((image_variables or {}) | environment("cpu", components)).items():
        if name.endswith("_PORT"):
            value = str(ports[declared[value]])
        variables[name] = f"{folder}{value}" if value.startswith("/") else value
    variables |= {"STOPLINE_HOST": "127.0.0.1", "STOPLINE_MODEL": str(model)}
    for component in components:
        _mount_secrets(read(f"components/{component}/deployment.yaml"), secrets, folder)

    inherited = {name: value for name, value in os.environ.items() if not name.startswith("STOPLINE_")}
    log_path = folder / "log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [STOPLINE, *CONTAINER["args"]], stdout=log, stderr=log, env=inherited | variables, start_new_session=True
        )
    try:
        pod = Pod(process, ports, log_path)
        eventually(lambda: pod.probe("startup") == 200, "the startup probe's success")
        yield pod
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _mount_secrets(deployment, secrets, folder):
    volumes = {volume["name"]: volume for volume in deployment["spec"]["template"]["spec"]["volumes"]}
    for mount in container_of(deployment)["volumeMounts"]:
        place = Path(f"{folder}{mount['mountPath']}")
        place.mkdir(parents=True)
        for key, content in secrets[volumes[mount["name"]]["secret"]["secretName"]].items():
            (place / key).write_bytes(content)
