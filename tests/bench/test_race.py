"""The race's arithmetic, with racers whose rates are given, and its files of random weights."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench.race import report
from bench.race.machine import limit_for
from bench.race.random_gguf import LOGIT_SPREAD, random_gguf
from bench.race.rounds import fresh_requests, race
from bench.race.shapes import SHAPES
from bench.timing import Timed
from engine.models.gguf import read_gguf
from tests.engine.driving import backend_for, in_chunks, random_tokens

RATES = {"bytes_a_second": 1e6, "operations_a_second": 1e9}


class Racer:
    def __init__(self, setting, rate, missing=0):
        self.name, self.setting, self.rate, self.missing, self.prompts = "racer", setting, rate, missing, []

    def run(self, requests):
        self.prompts += [list(start.tokens.ids) for start in requests if len(start.tokens.ids) == 20]
        return self.rate, [Timed(0, [1, 2, 3], start.stopping.max_tokens - self.missing) for start in requests]


def raced(ours, *peers):
    return race(ours, peers, lambda: fresh_requests(2, 20, 3), rounds=3)


def test_the_peer_races_with_its_faster_setting_on_the_same_requests():
    ours, slow, fast = Racer("", 120), Racer("slow", 40), Racer("fast", 60)
    result = raced(ours, slow, fast)
    assert (result["setting"], result["ratios"]) == ("fast", [2, 2, 2])
    assert (fast.prompts, slow.prompts) == (ours.prompts, ours.prompts[:2])


def test_a_racer_that_stops_short_ends_the_race():
    with pytest.raises(SystemExit, match=r"gave \[2, 2\] tokens"):
        raced(Racer("", 120, missing=1), Racer("", 60))


def test_separate_runs_make_one_table_in_which_the_later_result_counts():
    def result(streams, rate):
        about = {"processor": "a CPU", "part": "table", "row": "tiny", "streams": streams, "prompt": 20, "output": 3}
        return about | {"limit": None, "reading_ms": 1} | raced(Racer("", rate), Racer("-fa on", 100))

    text = report.markdown(report.latest([result(1, 90), result(4, 200), result(1, 130)]))
    assert "| tiny | 1.30× | 2.00× |" in text
    assert "0.90" not in text
    assert "Share of the limit" not in text


@pytest.mark.parametrize(("kind", "bytes_a_block"), [("F16", 64), ("Q4_0", 18)])
@pytest.mark.parametrize("heads", [[], ["output.weight"]])
def test_the_limit_counts_the_stored_bytes_that_a_step_reads(tmp_path, kind, bytes_a_block, heads):
    stored, writer = gguf.GGMLQuantizationType[kind], gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for name in ["token_embd.weight", "blk.0.attn_q.weight", *heads]:
        writer.add_tensor(name, gguf.quantize(np.ones((10, 32), np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    limit = limit_for(tmp_path / "model.gguf", RATES)
    assert (limit.weights, limit.head, limit.weight_bytes) == (640, 320, 20 * bytes_a_block)
    assert (limit.tokens_a_second(1, 128, 128) is None) == (kind == "Q4_0")


@pytest.mark.parametrize(
    ("name", "published"),
    [("Gemma-3-1B", 999_885_952), ("Qwen3.5-0.8B", 752_393_024), ("Qwen3-30B-A3B", 30_532_122_624)],
)
def test_a_shape_has_as_many_weights_as_the_published_text_model(name, published):
    weights = set(SHAPES[name].spec(SHAPES[name].layers).weights())
    assert sum(np.prod(weight.shape) for weight in weights) == published


def small_file(folder, name, kind):
    shape = SHAPES[name]
    keys = {"feed_forward_length": 256, "context_length": 1024}
    keys |= {"expert_count": 16, "expert_feed_forward_length": 256} if "expert_count" in shape.keys else {}
    return random_gguf(folder / "model.gguf", replace(shape, vocabulary=2000, keys=shape.keys | keys), 4, kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BF16", "Q4_K_M"])
@pytest.mark.parametrize("name", SHAPES)
def test_random_weights_give_logits_of_a_usual_spread_that_differ_from_token_to_token(tmp_path, name, kind):
    tokens = random_tokens(60)
    logits = in_chunks(backend_for(small_file(tmp_path, name, kind), "auto"), tokens, (30,))
    assert logits.std() == pytest.approx(LOGIT_SPREAD, rel=0.2)
    assert len(set(logits.argmax(1)) - set(tokens)) > 45


@pytest.mark.slow
def test_the_limit_counts_the_experts_that_a_step_is_likely_to_read(tmp_path):
    limit = limit_for(file := small_file(tmp_path, "Qwen3-30B-A3B", "F16"), RATES)
    experts = sum(stored.size for name, stored in read_gguf(file).tensors.items() if "_exps" in name)
    assert limit.reading_seconds(2) - limit.reading_seconds(1) == pytest.approx(experts / 4 / RATES["bytes_a_second"])
