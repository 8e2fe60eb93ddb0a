"""Help is quick because it imports nothing slow. That is held here, where a timing would be flaky."""

import sys

import pytest

from service.commands import COMMANDS
from tests.ecosystem.programs import attempt
from tests.running import STOPLINE

# Runs a script, and then lists the modules that it imported.
WATCH = """
import atexit, runpy, sys
before = set(sys.modules)
atexit.register(lambda: print(*sys.modules.keys() - before, file=sys.stderr))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Python 3.15's traceback imports _missing_stdlib_info, which the standard library's own list leaves out.
LIGHT = (sys.stdlib_module_names - {"asyncio", "ssl"}) | {"_missing_stdlib_info", "service", "stopline"}


@pytest.mark.parametrize("words", ["--help", "--version", *(f"{command} --help" for command in COMMANDS)])
def test_help_and_the_version_import_no_library(words):
    done = attempt(sys.executable, "-P", "-c", WATCH, STOPLINE, *words.split())
    assert done.returncode == 0, done.stderr
    assert "stopline" in done.stdout
    packages = {module.partition(".")[0] for module in done.stderr.split()}
    assert "service" in packages
    assert packages - LIGHT == set()
