"""Rules of the engine's layout that import-linter cannot state."""

import ast
from pathlib import Path

import engine

ENGINE = Path(engine.__file__).parent


def test_the_engine_takes_only_the_constraint_from_stopping():
    nodes = list(ast.walk(ast.parse((ENGINE / "interface.py").read_text())))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "stopping" in line] == ["from stopping import Constraint as Constraint"]
