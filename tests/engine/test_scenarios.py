"""Each family on each back end, through the engine, against float32 transformers."""

import pytest

from tests.engine.hybrids import HYBRIDS
from tests.engine.scenarios import SCENARIOS, Subject
from tests.random_models import EXPERTS, GEMMA3, build


def case(family, backend, config, slow=False):
    return pytest.param((family, backend, config), id=f"{family}-{backend}", marks=[pytest.mark.slow] * slow)


CASES = [
    case("llama", "kernels", {}),
    case("gemma3_text", "kernels", GEMMA3),
    case("qwen3_moe", "kernels", EXPERTS),
    case("qwen3_5_text", "kernels", HYBRIDS["qwen3_5_text"]),
    case("gemma3_text", "torch", GEMMA3, slow=True),
    case("qwen3_moe", "torch", EXPERTS, slow=True),
    *(case(family, "torch", config, slow=family != "qwen3_5_text") for family, config in HYBRIDS.items()),
]


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    family, backend, config = request.param
    return Subject(build(tmp_path_factory.mktemp(family), family, **config), backend)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_however_a_sequence_comes_about_it_is_scored_as_by_transformers(subject, scenario):
    scenario(subject)
