"""Running the outside programs that these tests drive."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(sys.executable).parent


def required(name, folder, remedy):
    """A program in this folder, or on PATH if there is none. Without it a test fails: it is never skipped."""
    return shutil.which(name, path=folder) or pytest.fail(f"{name} is missing: {remedy}", pytrace=False)


def attempt(*command, **options):
    # The limit allows for a download of torch.
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=1800, **options)


def run(*command, **options):
    """The output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
