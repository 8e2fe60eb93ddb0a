"""What can be checked of the Dockerfile without a container engine."""

import re
import tomllib

from tests.deployment.manifests import OVERLAYS, ROOT, environment, pod_of, read

DOCKERFILE = (ROOT / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))


def test_the_build_is_given_everything_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], project["project"]["readme"]}
    copied = {path for line in re.findall(r"^COPY ([^-].*)$", DOCKERFILE, re.MULTILINE) for path in line.split()[:-1]}
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert needed <= copied == let_in
    assert all((ROOT / path).exists() for path in copied)


def test_each_overlay_names_a_stage_that_runs_as_the_user_of_the_pod():
    context = pod_of(read("base/deployment.yaml"))["securityContext"]
    for overlay in OVERLAYS:
        [image] = read(f"overlays/{overlay}/kustomization.yaml")["images"]
        assert f"USER {context['runAsUser']}:{context['runAsGroup']}\n" in STAGES[image["newTag"]]


def test_the_image_and_the_manifests_serve_strict_http():
    assert "ENV STOPLINE_STRICT_HTTP=true\n" in STAGES["runtime"]
    assert {environment(overlay)["STOPLINE_STRICT_HTTP"] for overlay in OVERLAYS} == {"true"}
