"""The server's and the client's distributions, as someone outside the checkout gets them."""

import re
import tarfile
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

import stopline
from tests.ecosystem.installing import Environment, build, copy_checkout, files_of, floors_of
from tests.ecosystem.programs import ROOT, SCRIPTS, attempt, run
from tests.manual import aimed_at, blocks, read
from tests.running import SMOL, serving

pytestmark = pytest.mark.slow

# Each distribution's project folder, and its import packages within that.
PROJECTS = {
    "stopline": (".", ("protos/stopline/", "service/", "actors/", "stopping/", "engine/")),
    "stopline-client": ("protos", ("stopline/",)),
}
LITTER = ("notes.txt", "protos/notes.txt", "service/__pycache__/x.pyc", "protos/stopline/__pycache__/x.pyc", ".tools/x")

TYPED_CLIENT = """
from typing import assert_type

import grpc

import stopline
from stopline.v1.generation_pb2 import Delta, Finish

with stopline.Client("127.0.0.1:50051") as client, client.generate(stopline.Start(prompt="Hello")) as stream:
    assert_type(next(stream), Delta)
    assert_type(stream.finish, Finish | None)
    assert_type(client.describe().limits.max_tokens, int)
    stream.steer(max_tokens="ten")  # type: ignore[arg-type]
    next(stream).txet  # type: ignore[attr-defined]


async def first_text(client: stopline.AsyncClient) -> str:
    return (await anext(client.generate(stopline.Start(prompt="Hello")))).text


def code_of(error: stopline.Error) -> grpc.StatusCode:
    return error.code
"""
TYPED_STOPPING = """
from typing import assert_type

import stopping

model = stopping.Model(stopping.Vocabulary([b"a", b"b"]), frozenset({1}), 8)
progress = stopping.Generation(model, stopping.Rules(stop_strings=("aa",)), [0]).advance([0])
assert_type(progress.text, str)
assert_type(progress.finish, stopping.Finish | None)
stopping.Rules(max_tokens="ten")  # type: ignore[arg-type]
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each distribution's sdist and wheel, built in a checkout that has seen use."""
    used = copy_checkout(tmp_path_factory.mktemp("used"))
    for name in LITTER:
        (used / name).parent.mkdir(exist_ok=True)
        (used / name).touch()
    return {name: build(used / folder, tmp_path_factory.mktemp("dist")) for name, (folder, _) in PROJECTS.items()}


@pytest.fixture(scope="module")
def from_wheel(built, tmp_path_factory):
    """With no constraints, so with the newest dependencies, as a user would get them today."""
    environment = Environment(tmp_path_factory.mktemp("from-wheel"))
    environment.install(built["stopline"][1])
    return environment


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def check_types(environment, program):
    """Strict mode refuses an ignore that is not needed, so a name that is `Any` fails this."""
    environment.install("--constraints", ROOT / "constraints.txt", "types-grpcio", "types-protobuf")
    Path("program.py").write_text(program)
    assert "Success" in run(SCRIPTS / "mypy", "--strict", "--python-executable", environment.python, "program.py")


def check_the_clients_page(environment, server):
    examples = blocks(read("docs/client.md"), "python")
    assert examples
    for example in examples:
        said = run(environment.python, "-W", "error", "-c", aimed_at(server, example))
        is_agent_loop = "get_weather" in example
        assert re.search("Oslo" if is_agent_loop else r"\w.*\ntruncated: (True|False)\n\Z", said, re.DOTALL), said


@pytest.mark.parametrize("name", PROJECTS)
def test_a_distribution_holds_its_packages_with_their_data_and_nothing_else(name, built, checkout):
    (sdist, wheel), (folder, packages) = built[name], PROJECTS[name]
    source = {file for file in files_of(checkout / folder) if file.startswith(packages)}
    with tarfile.open(sdist) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    # Hatchling always adds the .gitignore, since a build from the sdist reads it.
    assert held == source | {"pyproject.toml", "PKG-INFO", "README.md", "LICENSE", ".gitignore"}

    info = f"{name.replace('-', '_')}-{stopline.__version__}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        held = {file for file in archive.namelist() if not file.startswith(info)}
        assert archive.read(info + "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        assert message_from_bytes(archive.read(info + "METADATA"))["License-Expression"] == "Apache-2.0"
    assert held == {file.removeprefix("protos/") for file in source}
    assert {"stopline/py.typed", "stopline/v1/generation.proto"} <= held


def test_the_wheel_serves_a_model_and_writes_nothing_where_it_is_installed(from_wheel, tmp_path):
    def installed():
        files = (path for path in from_wheel.folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path: path.stat().st_mtime_ns for path in files}

    # Taking away the permission to write would prove nothing to root.
    before = installed()
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": "", "HF_HOME": HF_HOME}
    with from_wheel.serving(SMOL, "--backend", "kernels", env=variables) as server:
        from_wheel.check_generation(server)
    assert installed() == before
    assert list((tmp_path / "cache/stopline").rglob("*.nbc"))


def test_the_wheel_writes_a_report_with_its_template_and_style(from_wheel):
    run(from_wheel.stopline, "report", ROOT / "tests/service/commands/results_v1.jsonl", "--html", "report.html")
    assert (ROOT / "service/commands/report/page.css").read_text().strip() in Path("report.html").read_text()


@pytest.mark.parametrize("program", [TYPED_CLIENT, TYPED_STOPPING], ids=["stopline", "stopping"])
def test_a_users_program_sees_the_types_in_the_wheel(from_wheel, program):
    check_types(from_wheel, program)


def test_pip_installs_a_server_from_a_git_url(checkout, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install("--constraints", checkout / "constraints.txt", "--requirements", checkout / "pyproject.toml")
    environment.pip_install(f"git+{checkout.as_uri()}")
    assert run(environment.stopline, "--version") == f"stopline {stopline.__version__}\n"
    with environment.serving(SMOL) as server:
        environment.check_generation(server)


@pytest.fixture(scope="module")
def server():
    with serving(SMOL) as server:
        yield server


@pytest.mark.parametrize("source", ["{checkout}/protos", "git+file://{checkout}#subdirectory=protos"])
def test_pip_installs_a_typed_client_with_grpc_and_protobuf_alone(source, checkout, server, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.pip_install(source.format(checkout=checkout))
    # grpcio itself needs typing-extensions.
    assert environment.versions().keys() - {"typing-extensions"} == {"stopline-client", "grpcio", "protobuf"}
    assert not environment.stopline.exists()
    for name in ("service", "actors", "engine", "stopping"):
        assert f"No module named '{name}'" in attempt(environment.python, "-c", f"import {name}").stderr
    check_the_clients_page(environment, server)
    check_types(environment, TYPED_CLIENT)


def test_the_client_works_with_its_lowest_dependencies(checkout, server, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install_floors(checkout / "protos")
    assert floors_of(checkout / "protos").items() <= environment.versions().items()
    check_the_clients_page(environment, server)
