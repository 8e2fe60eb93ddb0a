"""Building the distributions from a copy of the checkout, and installing them in environments outside it."""

import contextlib
import json
import shutil
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests import running
from tests.ecosystem.programs import ROOT, SCRIPTS, attempt, required, run


def uv(*words):
    return run(required("uv", SCRIPTS, "run `make install`"), *words)


def files_of(repository):
    """What a commit of everything would hold."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=repository)
    return {name for name in listed.split("\0") if (repository / name).is_file()}


def copy_checkout(folder):
    """A new repository whose one commit is the working tree, so that uncommitted changes are tested too."""
    for name in files_of(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "--message", "Copy the working tree", cwd=folder)
    return folder


def build(project, folder):
    """The sdist, and the wheel that is built from it."""
    uv("build", "--python", sys.executable, "--out-dir", folder, project)
    [sdist], [wheel] = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


def floors_of(project):
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = {}
    for requirement in map(Requirement, declared):
        bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
        assert bounds, f"{requirement} has no floor"
        floors[canonicalize_name(requirement.name)] = max(bounds)
    return floors


class Environment:
    """An empty virtual environment."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.python, self.stopline = folder, folder / "bin/python", folder / "bin/stopline"

    def install(self, *words):
        """With uv, which links torch from its cache where pip would unpack gigabytes."""
        uv("pip", "install", "--python", self.python, *words)

    def pip_install(self, *words):
        run(sys.executable, "-m", "pip", "--python", self.python, "install", *words)

    def install_floors(self, project):
        self.install("--resolution", "lowest-direct", project)

    def versions(self):
        listed = json.loads(uv("pip", "list", "--python", self.python, "--format", "json"))
        return {canonicalize_name(entry["name"]): Version(entry["version"]) for entry in listed}

    @contextlib.contextmanager
    def serving(self, model, *flags, **options):
        """This environment's own server."""
        with running.serving(model, *flags, program=(str(self.stopline),), **options) as server:
            assert server.batcher().cmdline()[0] == str(self.python)
            yield server

    def check_generation(self, server):
        """The command line of this environment gets a real answer, ended by a stop string, from the real model."""
        words = ["One, two, three,", "--raw", "--temperature", 0, "--stop", " six", "--server", server.address]
        done = attempt(self.stopline, "generate", *words)
        assert (done.returncode, done.stdout.strip()) == (0, "four, five,"), (done.stdout, done.stderr)
        assert "STOP_STRING" in done.stderr
