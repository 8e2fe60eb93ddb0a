"""The recorded outputs of the `canitoolcall` package, judged by its own checks. docs/tools.md gives the score.

The package has no tokenizers, so each output is split into words, which are grouped into steps by every one of its
strategies, and in three more ways. Run this file as a module to print the score.
"""

import json
import random
import re
from collections import Counter

import pytest
from canitoolcall import checks, chunking, fixtures, results

from stopping import Generation, Model, Reason, Reasoning, Rules, Tool, Tools, Vocabulary
from stopping.events import join_progress
from stopping.segments.families import KNOWN_MARKERS
from tests.stopping.playing import split_anywhere

pytestmark = pytest.mark.slow

THINK = "<think>"
# By the start of the reference model's name: its syntax, and what opens its trace.
MODELS = {
    "Qwen/Qwen3-Coder": ("qwen-xml", None),
    "Qwen/Qwen3-4B-Instruct": ("hermes", None),
    "Qwen/Qwen3-": ("hermes", THINK),
    "Qwen/Qwen3.": ("qwen-xml", THINK),
    "zai-org/": ("glm", THINK),
    "meta-llama/Llama-3": ("llama3", None),
    "meta-llama/Llama-4": ("llama4", None),
    "mistralai/Mistral-7B": ("mistral-array", None),
    "mistralai/Magistral-Small-2506": ("mistral", THINK),
    "mistralai/": ("mistral", "[THINK]"),
    "deepseek-ai/DeepSeek-V3-": ("deepseek-v3", None),
    "deepseek-ai/DeepSeek-V3.1": ("deepseek-v3.1", THINK),
    "deepseek-ai/DeepSeek-V3.2": ("deepseek-v3.2", THINK),
    "deepseek-ai/DeepSeek-V4.1": ("deepseek-v4.1", THINK),
    "deepseek-ai/DeepSeek-V4": ("deepseek-v4", THINK),
    "moonshotai/Kimi-K2": ("kimi-k2", THINK),
    "moonshotai/Kimi-K3": ("kimi-k3", "<|open|>think<|sep|>"),
    "google/gemma-4": ("gemma4", "<|channel>thought\n"),
    "openai/gpt-oss": ("gpt-oss", "<|channel|>analysis<|message|>"),
}
ALL_SPECIAL = ("mistral", "gemma4")
WORD = re.compile(rb" ?\w+|[^\w\s]+\n*|\s+")
# The fixtures that fail, each with its cause.
MISSES = {
    # These two recordings go on past <|call|>, which is an end token.
    "gpt-oss/vllm-sequential-calls",
    "gpt-oss/vllm-call-then-final",
    # A message to an undeclared tool becomes part of the trace. The fixture expects it to be dropped.
    "gpt-oss/llamacpp-builtin-python-recipient",
    # There is stray text among the markers. A live model would be masked there, but a recording cannot be.
    "kimi/k2i-vllm-noise-between-markers",
    # The prompt opens a trace that never closes, so the text is trace.
    "kimi/k3-bug-response-only-completion",
    # The list is cut in its second call. The first call is whole and is delivered, but the fixture expects none.
    "llama/l4-truncated-missing-close-bracket",
}


def texts_in(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)
    elif isinstance(value, str):
        yield from (value, json.dumps(value, ensure_ascii=False)[1:-1])


def pieces_of(fixture, special, cut):
    """Each piece, and whether it is special. A marker that the fixture expects as text is spelled in ordinary ones."""
    raw, expected = fixture.raw_output, fixture.expected
    values = [expected.reasoning_content, *(dict(call.arguments) for call in expected.tool_calls)] if expected else []
    marker = re.compile("|".join(map(re.escape, special)))
    quoted = [
        (at := raw.find(text), at + len(text)) for text in texts_in(values) if marker.search(text) and text in raw
    ]
    pieces, done = [], 0
    for found in [*marker.finditer(raw), None]:
        if not (found and any(start <= found.start() < end for start, end in quoted)):
            if plain := raw[done : found and found.start()].encode():
                pieces += [(piece, False) for piece in cut(plain)]
            pieces, done = (
                pieces + [(found[0].encode(), True)] * bool(found) if found else pieces,
                found and found.end(),
            )
    return pieces


def prepare(fixture, family, cut):
    """The model, the rules, the prompt, and the tokens that were recorded."""
    syntax, trace_open = next(row for start, row in MODELS.items() if fixture.models[0].startswith(start))
    reference = next(model for model in family.reference_models if model.repo == fixture.models[0])
    ends = list(reference.stop_tokens)
    is_special = lambda marker: marker.startswith("<|") or (family.slug in ALL_SPECIAL and "think>" not in marker)  # noqa: E731
    special = list(dict.fromkeys([*ends, *filter(is_special, family.markers)]))
    pieces = pieces_of(fixture, special, cut)
    plain = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *(p for p, hidden in pieces if not hidden)]))
    vocabulary = Vocabulary([*map(str.encode, special), *plain], range(len(special)))
    model = Model(vocabulary, frozenset(range(len(ends))), 100_000, tool_syntax=syntax)
    tokens = [special.index(p.decode()) if hidden else vocabulary.plain_by_piece[p] for p, hidden in pieces]

    functions = [tool["function"] for tool in fixture.tools]
    tools = [Tool(each["name"], json.dumps(each.get("parameters") or {})) for each in functions]
    close = next((close for open, close in KNOWN_MARKERS if open == trace_open and "response>" not in close), None)
    is_cut = "truncated" in fixture.tags
    rules = Rules(
        max_tokens=len(tokens) if is_cut else None,
        tools=Tools(tools) if tools else None,
        reasoning=Reasoning(open=trace_open, close=close) if trace_open else None,
    )
    prompt = reference.default_generation_prompt if fixture.generation_prompt is None else fixture.generation_prompt
    prompt = [vocabulary.plain_by_piece[bytes([byte])] for byte in f"?{prompt}".encode()]
    return model, rules, prompt, tokens if is_cut else [*tokens, 0]


def replay(model, rules, prompt, tokens, strategy):
    generation = Generation(model, rules, prompt)
    steps = [generation.advance(())]
    for group in chunking.split(tokens, strategy, model.vocabulary.special):
        if not steps[-1].finish:
            steps.append(generation.advance(group))
            # A model would choose another token, but a recording cannot.
            if len(steps[-1].tokens) < len(group) and not steps[-1].finish:
                steps.append(generation.end(Reason.CANCELLED))
    whole = join_progress(steps)
    calls = tuple(results.ParsedToolCall(call.name, call.arguments) for call in whole.tool_calls)
    return results.ParseResult(whole.text or None, whole.reasoning_text or None, calls)


def judge(fixture):
    """The package's verdict, and the detail of its first failure."""
    family, rng = fixtures.load_family(fixture.family), random.Random(0)
    cuts = {
        "bytes": lambda data: [bytes([byte]) for byte in data],
        "whole": lambda data: [data],
        "anywhere": lambda data: split_anywhere(data, rng),
    }
    strategies, in_words = chunking.parse_strategies(None), prepare(fixture, family, WORD.findall)
    streams = {strategy.id: replay(*in_words, strategy) for strategy in strategies}
    streams |= {name: replay(*prepare(fixture, family, cut), strategies[2]) for name, cut in cuts.items()}
    rows = checks.run_checks(fixture, family, results.Observation(streams["one"], streams))
    failures = [f"{row.check} [{row.strategy}] {row.detail}" for row in rows if row.status.value in ("fail", "error")]
    return results.worst_status(row.status for row in rows).value, failures[:1]


FIXTURES = fixtures.load_fixtures()


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.id)
def test_a_recorded_output_is_read_as_its_fixture_expects(fixture):
    status, failures = judge(fixture)
    assert (status in ("pass", "soft_pass")) == (fixture.id not in MISSES), failures


if __name__ == "__main__":
    score = Counter()
    for each in FIXTURES:
        verdict, why = judge(each)
        score[verdict] += 1
        if why:
            print(each.id, why[0][:400], flush=True)
    print(dict(score))
