"""The chat templates and vocabularies of published models that llama.cpp collects. `make` fetches them."""

import os
from pathlib import Path

import pytest

from tests.ecosystem.programs import ROOT

MODELS = ROOT / ".tools/llama.cpp/models"


class Collection:
    """The files with this suffix in a folder, or in the one that the environment variable names in its place."""

    def __init__(self, folder, suffix, variable):
        self._folder, self._suffix = Path(os.environ.get(variable) or folder), suffix
        self._names = sorted(path.name.removesuffix(suffix) for path in self._folder.glob(f"*{suffix}"))

    def each(self, among=None, but=()):
        """Parametrizes a test by `name`. With no files at all, it gets one case, which fails."""
        names = [name for name in self._names if name not in but and (among is None or name in among)]
        return pytest.mark.parametrize("name", names if self._names else ["missing"])

    def path(self, name):
        if not self._names:
            pytest.fail(f"{self._folder} has no {self._suffix} file: run `make ecosystem-tools`", pytrace=False)
        return self._folder / f"{name}{self._suffix}"
