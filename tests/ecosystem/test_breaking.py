"""`make lint` holds the proto to the baseline. It needs no git history to do so."""

import shutil
import sys

import pytest

from tests.ecosystem.programs import ROOT, attempt

FIELD = "  bool wrap_up = 3;\n"


@pytest.fixture
def make(tmp_path):
    """Puts other text in the place of a field of the proto, in a copy, and makes a target there."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "stopline/v1/generation.proto"
    original = proto.read_text()
    assert original.count(FIELD) == 1

    def make(target, text):
        proto.write_text(original.replace(FIELD, text))
        return attempt("make", "--assume-old=install", f"VENV={sys.prefix}", target, cwd=tmp_path)

    return make


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "was deleted"), ("string wrap_up = 3;", "changed type"), ("bool wind_up = 3;", "changed name")],
)
def test_lint_refuses_a_change_that_would_break_callers(make, text, complaint):
    done = make("lint", text)
    assert complaint in done.stdout
    assert "breaking] Error" in done.stderr


def test_a_new_field_is_allowed_and_a_new_baseline_guards_it(make):
    assert make("baseline", FIELD + "bool hurry = 999;").returncode == 0
    done = make("breaking", FIELD)
    assert done.returncode != 0
    assert '"hurry"' in done.stdout


def test_a_new_baseline_cannot_hide_a_break(make):
    assert make("baseline", "").returncode != 0
    assert make("breaking", FIELD).returncode == 0
