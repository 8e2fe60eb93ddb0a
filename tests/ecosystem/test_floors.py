"""The server with the lowest version of every dependency that it declares."""

import os

import pytest

from tests.ecosystem.installing import Environment, copy_checkout, floors_of
from tests.ecosystem.programs import ROOT, run
from tests.running import SMOL

TEST_TOOLS = ("hypothesis", "jsonschema", "openai", "pydantic", "pytest", "pytest-trio", "regex", "trustme")
# Between them, these reach every dependency.
SUITES = (
    "tests/actors/test_runtime.py",
    "tests/actors/test_wire.py",
    "tests/service/commands/test_batch.py",
    "tests/service/commands/test_calibrate_budget.py",
    "tests/service/commands/test_report.py",
    "tests/end_to_end/test_production_records.py",
    "tests/end_to_end/test_resuming.py",
    "tests/end_to_end/test_serving.py",
    "tests/engine/cpu/test_compiler.py",
    "tests/engine/models",
    "tests/engine/test_sampler.py",
    "tests/engine/transformers",
    "tests/service/model",
    "tests/service/processes",
    "tests/stopping/formats/test_regexes_and_grammars.py",
    "tests/stopping/text/test_detokenizer.py",
)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def lowest(checkout, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("lowest"))
    environment.install_floors(checkout)
    return environment


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """Another version of numba would replace the kernels that are cached for ours."""
    return {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("kernels"))}


def test_the_client_and_the_server_have_the_same_floors():
    assert floors_of(ROOT / "protos").items() <= floors_of(ROOT).items()


def test_the_suites_for_the_floors_exist():
    assert [suite for suite in SUITES if not (ROOT / suite).exists()] == []


@pytest.mark.slow
def test_all_the_floors_can_be_installed_together(lowest, checkout):
    floors, versions = floors_of(checkout), lowest.versions()
    assert {name: versions[name] for name in floors} == floors


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["kernels", "torch"])
def test_the_floors_serve_a_model(lowest, backend, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with lowest.serving(SMOL, "--backend", backend, env=variables) as server:
        lowest.check_generation(server)


@pytest.mark.slow
def test_the_floors_pass_the_suites_that_lean_on_them(lowest, checkout, variables, tmp_path):
    before = lowest.versions()
    lowest.install(*TEST_TOOLS)
    assert before.items() <= lowest.versions().items(), "a test tool raised a dependency"
    run(
        lowest.python, "-m", "pytest", "-q", f"--basetemp={tmp_path}", *SUITES, cwd=checkout, env=os.environ | variables
    )
