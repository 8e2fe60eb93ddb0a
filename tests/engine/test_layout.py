"""Rules of the engine's layout that import-linter cannot state."""

import ast
from pathlib import Path

import engine
from engine.models.families import FAMILIES
from tests.random_models import SMALL

ENGINE = Path(engine.__file__).parent


def test_the_engine_takes_only_the_constraint_from_stopping():
    nodes = list(ast.walk(ast.parse((ENGINE / "interface.py").read_text())))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "stopping" in line] == ["from stopping import Constraint as Constraint"]


def files_that_spell(words):
    return {str(path.relative_to(ENGINE)) for path in ENGINE.rglob("*.py") if any(w in path.read_text() for w in words)}


def test_only_the_families_spell_tensor_names():
    config = SMALL | {"vocab_size": 300}
    names = {weight.name for read_spec in FAMILIES.values() for weight in read_spec(config, ()).weights()}
    # Parts such as `model` and `mlp` are ordinary words too.
    parts = {part for name in names for part in name.split(".") if "_" in part}
    assert {Path(file).parts[0] for file in files_that_spell(parts | names)} == {"models"}
