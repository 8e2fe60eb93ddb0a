"""A back end refuses a spec that its kernels would get wrong."""

from dataclasses import replace

import pytest

from engine.cpu import support as cpu
from engine.gpu import support as gpu
from engine.models import qwen3
from engine.models.spec import Unsupported
from tests.random_models import SMALL

CONFIG = SMALL | {"vocab_size": 300}


@pytest.mark.parametrize("support", [cpu, gpu], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "its activation is gelu"),
        ({"num_key_value_heads": 1}, "its shape of attention differs from layer to layer"),
    ],
)
def test_a_later_layer_that_the_kernels_cannot_run_is_refused(support, change, reason):
    spec, other = qwen3.read_spec(CONFIG, ()), qwen3.read_spec(CONFIG | change, ())
    with pytest.raises(Unsupported, match=reason):
        support.check_spec(replace(spec, layers=(spec.layers[0], other.layers[1])))


def test_the_cpu_kernels_refuse_head_norms_in_only_some_layers():
    spec = qwen3.read_spec(CONFIG, ())
    bare = replace(spec.layers[1], attention=replace(spec.layers[1].attention, head_norms=()))
    with pytest.raises(Unsupported, match="head norms"):
        cpu.check_spec(replace(spec, layers=(spec.layers[0], bare)))
