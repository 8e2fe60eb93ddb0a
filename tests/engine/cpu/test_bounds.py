"""The kernels check no bounds. These tests give them odd shapes, and memory in which a stray read or write shows."""

import numpy as np
import pytest

from engine.backend import NO_STATE, Chunk, blocks_for
from engine.cpu import backend, batch, layout, packing
from engine.loading import Options, load_backend
from tests.engine.driving import TOLERANCE, error, logits_of, random_tokens, reference
from tests.random_models import DELTA, EXPERTS, GEMMA3, build

CONTEXT, MARGIN = 96, 4096
# As a float of any width, bytes of this value are NaN.
POISON = 0xFF
TOKENS = random_tokens(CONTEXT)
SIZES = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
ODD_DELTA = {"linear_num_value_heads": 6, "linear_key_head_dim": 19, "linear_value_head_dim": 35}
SHAPES = {
    "tiny-heads": ((30, 3, 3, 2, 7), {"vocab_size": 333, "tie_word_embeddings": True}),
    "heads-of-80": ((42, 3, 1, 80, 53), {"model_type": "qwen3"}),
    "heads-of-256": ((290, 2, 2, 256, 33), {"attention_bias": True}),
    "29-heads-to-one": ((58, 29, 1, 22, 257), {"model_type": "mistral", "sliding_window": 33}),
    "gemma3": ((42, 3, 1, 22, 53), GEMMA3 | {"model_type": "gemma3_text"}),
    "experts": ((290, 2, 1, 22, 33), EXPERTS | {"model_type": "qwen3_moe", "num_experts": 35, "mlp_only_layers": [1]}),
    "delta": ((42, 3, 1, 24, 53), DELTA | ODD_DELTA | {"model_type": "qwen3_5_text"}),
}


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    sizes, config = SHAPES[request.param]
    config = config | dict(zip(SIZES, sizes, strict=True)) | {"initializer_range": 0.05}
    return build(tmp_path_factory.mktemp("odd"), max_position_embeddings=CONTEXT, **config)


@pytest.fixture
def margins(monkeypatch):
    """The poisoned bytes before and after each of the kernels' arrays."""
    found = []

    def between_margins(shape, dtype=np.float32):
        raw = layout.aligned_zeros((int(np.prod(shape)) * np.dtype(dtype).itemsize + 2 * MARGIN,), np.uint8)
        raw[:MARGIN] = raw[-MARGIN:] = POISON
        found.extend([raw[:MARGIN], raw[-MARGIN:]])
        return raw[MARGIN:-MARGIN].view(dtype).reshape(shape)

    for module in (backend, batch, packing):
        monkeypatch.setattr(module, "aligned_zeros", between_margins)
    return found


def load(folder, quantize):
    loaded = load_backend(Options(str(folder), backend="kernels", threads=1, quantize=quantize), lambda news: None)
    loaded.allocate(blocks_for(CONTEXT), states=1)
    return loaded


def whole_context(loaded, step):
    chunks = [(TOKENS[start : start + step], start) for start in range(0, CONTEXT, step)]
    blocks = range(blocks_for(CONTEXT))
    steps = [
        Chunk(part, start, blocks, len(part), 0 if start else NO_STATE, [(len(part), 0)]) for part, start in chunks
    ]
    return np.concatenate([loaded.forward([chunk]).copy() for chunk in steps])


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, TOLERANCE), ("q8_0", 0.05), ("q4_0", 0.5)])
def test_a_full_context_stays_within_its_arrays(folder, margins, quantize, tolerance):
    got = whole_context(load(folder, quantize), CONTEXT)
    errors = [*map(error, got, logits_of(reference(folder), TOKENS))]
    # Rounding gives a few rows other experts.
    assert np.quantile(errors, 0.75 if quantize else 1) < tolerance
    assert all((margin == POISON).all() for margin in margins)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_nothing_that_an_earlier_request_left_reaches_the_next(folder, quantize):
    loaded = load(folder, quantize)
    want = whole_context(loaded, CONTEXT).tobytes()
    for step in (1, 29):
        work, sizes, delta = loaded._work, loaded._model.sizes, loaded._model.delta.sizes
        # No kernel writes the padding of these two, so no request can leave anything there.
        written = {id(work.attended.floats): sizes.heads * sizes.head_size}
        written[id(work.recalled.floats)] = delta.key_heads * delta.sharing * delta.value_size
        for part in (loaded._cache, loaded._states[0], *work, *loaded._expert_work):
            for array in part if isinstance(part, tuple) else [part]:
                array[..., : written.get(id(array))].view(np.uint8)[...] = POISON
        assert whole_context(loaded, step).tobytes() == want
