"""A server of a gated-delta hybrid, which drafts and runs ahead, gives the scores of float32 transformers."""

import pytest
import torch
import transformers

from tests.end_to_end.calls import generate
from tests.engine.driving import logits_of, reference
from tests.engine.hybrids import build_hybrid
from tests.running import serving

CHAT = [{"role": "user", "content": "Write a long word of only three letters."}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module", params=["torch", pytest.param("kernels", marks=pytest.mark.slow)])
def server(folder, request):
    flags = ("--backend", request.param, "--threads", 1, "--speculation", "on", "--run-ahead", "on")
    with serving(folder, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def start(tokenizer):
    """Answers of three letters repeat themselves, so there are drafts, and they are the same tokens when sent back."""
    bias = dict.fromkeys(tokenizer.convert_tokens_to_ids(list("xzq")), 100)
    return {"sampling": {"temperature": 1, "seed": 3, "logit_bias": bias}, "logprobs": {"top": 1}, "resumable": True}


def assert_scored_right(folder, prompt, scores):
    tokens = [score.token_id for score in scores]
    rows = torch.from_numpy(logits_of(reference(folder), prompt + tokens)).log_softmax(1)[len(prompt) - 1 : -1]
    assert [score.logprob for score in scores] == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=1e-3)


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_next_turn_starts_from_the_state_that_the_last_one_left(folder, tokenizer, server, start):
    first = generate(server, chat={"messages": CHAT}, stopping={"max_tokens": 60}, **start)
    messages = [*CHAT, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Another."}]
    second = generate(server, chat={"messages": messages}, stopping={"max_tokens": 20}, **start)
    assert second.finish.usage.cached_prompt_tokens >= first.finish.usage.prompt_tokens + 60 - 16
    assert_scored_right(folder, prompt_of(tokenizer, CHAT), first.joined("logprobs"))
    assert_scored_right(folder, prompt_of(tokenizer, messages), second.joined("logprobs"))
    assert server.metric("stopline_draft_tokens_total", outcome="accepted") > 0
    assert server.metric("stopline_draft_tokens_total", outcome="rejected") > 0


def test_a_resume_token_goes_on_exactly(folder, tokenizer, server, start):
    chat = {"messages": [{"role": "user", "content": "Go on."}]}
    parts = [generate(server, chat=chat, stopping={"max_tokens": 13}, **start)]
    for _ in range(3):
        again = {"resume_token": parts[-1].finish.resume_token, "logprobs": {"top": 1}, "resumable": True}
        parts.append(generate(server, stopping={"max_tokens": 13}, **again))
    whole = generate(server, chat=chat, stopping={"max_tokens": 52}, cache_salt="apart", **start)
    assert [token for part in parts for token in part.tokens] == whole.tokens
    scores = [score for part in parts for score in part.joined("logprobs")]
    assert_scored_right(folder, prompt_of(tokenizer, chat["messages"]), scores)
