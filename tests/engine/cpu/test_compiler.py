"""The kernels lean on parts of numba that it does not promise to keep. These tests fail if one stops working."""

import numba
import pytest

from engine.cpu import compiler


def counts_references(decorate):
    """Returning an argument takes a reference to it, which no optimiser can remove."""
    identity, signature = decorate(lambda array: array), (numba.float32[::1],)
    identity.compile(signature)
    return "@NRT_incref(" in identity.inspect_llvm(signature)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


def test_kernels_count_no_references():
    assert counts_references(numba.njit)
    assert not counts_references(compiler.kernel)
    assert not counts_references(compiler.entry_point)


def test_machine_code_is_kept_in_the_folder_that_is_named_after_the_kernels_source(tmp_path):
    compiler.entry_point(lambda: 1)()
    assert list(tmp_path.glob("stopline/*/*/*.nbc"))
