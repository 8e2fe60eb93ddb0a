"""Each family on each back end, through the engine, against float32 transformers."""

import pytest

from tests.engine.hybrids import HYBRIDS, with_long_memory
from tests.engine.scenarios import SCENARIOS, Subject
from tests.random_models import build

GEMMA3 = {"head_dim": 16, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def case(family, backend, config, slow=False):
    return pytest.param((family, backend, config), id=f"{family}-{backend}", marks=[pytest.mark.slow] * slow)


CASES = [
    case("llama", "kernels", {}),
    case("gemma3_text", "torch", GEMMA3, slow=True),
    case("qwen3_moe", "torch", QWEN3_MOE, slow=True),
    *(case(family, "torch", config, slow=family != "qwen3_5_text") for family, config in HYBRIDS.items()),
]


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    family, backend, config = request.param
    return Subject(with_long_memory(build(tmp_path_factory.mktemp(family), family, **config)), backend)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_however_a_sequence_comes_about_it_is_scored_as_by_transformers(subject, scenario):
    scenario(subject)
