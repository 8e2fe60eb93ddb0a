"""On a model whose answers depend on their input, the server's numbers are those of float32 transformers."""

import json

import pytest

from tests.end_to_end.calls import AS_PERSON, CHAT, Stream, complete, generate

PROMPT = list(range(40, 80))
TOLERANCE = 2e-3
THINKING = [*PROMPT, 5]
FREE = {"max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def reference(tiny_llama):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)

    def logprobs(tokens):
        """Row i is for the token after tokens[i]."""
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    return logprobs


def assert_scores(reference, before, scores):
    tokens = [score.token_id for score in scores]
    assert tokens
    for row, score in zip(reference(before + tokens)[len(before) - 1 :], scores, strict=False):
        assert score.logprob == pytest.approx(float(row[score.token_id]), abs=TOLERANCE)
        top = [other.logprob for other in score.top]
        assert top == pytest.approx(row.topk(len(top)).values.tolist(), abs=TOLERANCE)
        assert top == pytest.approx([float(row[other.token_id]) for other in score.top], abs=TOLERANCE)


def test_logprobs_are_the_models_own_whatever_the_sampling(llama, reference):
    sampling = {"temperature": 1.7, "seed": 1, "repetition_penalty": 1.5, "logit_bias": {50: 3}}
    reply = generate(llama, tokens={"ids": PROMPT}, sampling=sampling, stopping=FREE, logprobs={"top": 3})
    assert [(score.token_id, len(score.top)) for score in reply.joined("logprobs")] == [(t, 3) for t in reply.tokens]
    assert_scores(reference, PROMPT, reply.joined("logprobs"))


@pytest.mark.parametrize("budget", [0, 2])
def test_prompt_logprobs_cover_the_prompt_even_when_it_is_cached(llama, reference, budget):
    generate(llama, tokens={"ids": PROMPT}, stopping={"max_tokens": 1})
    reply = complete(
        llama, tokens={"ids": PROMPT}, stopping={"max_tokens": budget}, logprobs={"prompt": True, "top": 2}
    )
    assert [score.token_id for score in reply.output.prompt_logprobs] == PROMPT[1:]
    assert_scores(reference, PROMPT[:1], reply.output.prompt_logprobs)


def test_the_eos_trace_is_the_sum_over_the_end_tokens(llama, reference):
    reply = generate(llama, tokens={"ids": PROMPT}, stopping=FREE, trace_eos=True)
    ending = reference(PROMPT + reply.tokens)[len(PROMPT) - 1 : -1, [0, 2]].exp().sum(-1)
    assert reply.joined("eos_probabilities") == pytest.approx(ending.tolist(), rel=1e-2)


FORCED = {
    "reasoning_cut": {"tokens": {"ids": THINKING}, "reasoning": {"max_tokens": 4, "close": "[done]"}},
    "landed": {"tokens": {"ids": PROMPT}, "format": AS_PERSON},
}


@pytest.mark.parametrize("mark", FORCED)
def test_after_forced_tokens_the_model_has_read_the_final_sequence(llama, reference, mark):
    start = FORCED[mark] | {"sampling": {"temperature": 0}, "stopping": FREE}
    scored, plain = generate(llama, **start, logprobs={"top": 1}), generate(llama, **start)
    assert getattr(scored.finish, mark)
    assert_scores(reference, start["tokens"]["ids"], scored.joined("logprobs"))
    # Without logprobs, forced tokens take another path to the model.
    assert plain.tokens == scored.tokens
    if mark == "landed":
        json.loads(plain.text)


def test_after_a_resume_the_model_has_read_the_final_sequence(llama, reference):
    start = FORCED["reasoning_cut"] | {"stopping": FREE | {"max_tokens": 7}, "logprobs": {"top": 1, "prompt": True}}
    first = generate(llama, **start, sampling={"seed": 3}, resumable=True)
    second = generate(llama, resume_token=first.finish.resume_token, stopping={"max_tokens": 10})
    assert_scores(reference, THINKING + first.tokens, second.joined("logprobs"))
    assert not second.joined("prompt_logprobs")
    again = generate(llama, resume_token=first.finish.resume_token, stopping={"max_tokens": 1}, logprobs={"prompt": 1})
    assert_scores(reference, THINKING[:1], again.joined("prompt_logprobs"))


def test_greedy_tokens_are_the_likeliest(llama, reference):
    for sampling in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}):
        reply = generate(llama, tokens={"ids": PROMPT}, sampling=sampling, stopping=FREE)
        assert reply.tokens == reference(PROMPT + reply.tokens)[len(PROMPT) - 1 : -1].argmax(-1).tolist()


def test_a_seed_gives_the_same_answer_alone_and_in_a_batch(llama):
    alone = generate(llama, chat=CHAT, stopping=FREE)
    seeds = [alone.started.seed, 0, 2**64 - 1, alone.started.seed]
    streams = [Stream(llama, chat=CHAT, stopping=FREE, sampling={"seed": seed}) for seed in seeds]
    assert [stream.end().tokens == alone.tokens for stream in streams] == [True, False, False, True]
    assert [stream.started.seed for stream in streams] == seeds
    assert generate(llama, chat=CHAT, stopping=FREE).started.seed != alone.started.seed


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_large_penalty_rules_out_repeats(llama, penalty):
    tokens = generate(llama, chat=CHAT, stopping=FREE | {"max_tokens": 150}, sampling={penalty: 100}).tokens
    assert len(set(tokens)) == 150


def test_a_prefix_is_shared_within_a_salt_and_changes_nothing(llama):
    def ask(salt):
        reply = generate(
            llama, prompt="a long shared prefix " * 9, sampling={"seed": 1}, stopping=FREE, cache_salt=salt
        )
        return reply.finish.usage.cached_prompt_tokens, reply.tokens

    counts, answers = zip(*map(ask, ["ours", "ours", "theirs", ""]), strict=True)
    assert (counts[0], *counts[2:]) == (0, 0, 0)
    assert 150 < counts[1] < 189
    assert answers == (answers[0],) * 4
