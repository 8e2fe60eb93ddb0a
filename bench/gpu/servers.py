"""Checks real servers on small models, through gRPC."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

from bench.gpu.kernels import WIDE, require_no_fallback
from bench.gpu.shapes import Skipped
from tests import random_models
from tests.end_to_end import test_conformance as conformance
from tests.end_to_end.calls import Stream, describe, generate
from tests.running import serving
from tests.scripted.cases import all_cases

PENALTY = 1.3
# How far a chosen token's logit may be below the best in float32, in standard deviations of its row. Rounding flips
# only a near tie, whereas a random token is nearly 3 below.
NEAR_TIE = 0.5
GROUPS = ("core", "random", "refusals", "rules", "reasoning", "landing")


def check_server(run, figures):
    _check_answers(run, figures, random_models.build(run.folder / "server", **_sizes(run)), "triton")


def check_hybrid(run, figures):
    folder = random_models.build(run.folder / "hybrid", "qwen3_5_text", **random_models.DELTA)
    _check_answers(run, figures, folder, "torch")


def check_tensor_parallel(run, figures):
    if not run.trial and torch.cuda.device_count() < 2:
        raise Skipped("there is one GPU")
    folder = random_models.build(run.folder / "tensor-parallel", **_sizes(run))
    _check_answers(run, figures, folder, "triton", "--tensor-parallel", 2)


def check_conformance(run, figures):
    """The scripted model is a GPT-2, so it runs on the torch back end."""
    cases = [case for case in all_cases(0, 20, []) if conformance.fits(case, "byte-level")]
    trials = list(conformance.prepare(run.folder / "tape", cases, "byte-level"))
    with serving(run.folder / "tape", *run.server_flags) as server:
        require_no_fallback(server.log.splitlines())
        stage = conformance.Stage(server, trials, runs_ahead=True)
        for group in GROUPS:
            conformance.test_each_case_gets_its_answer_and_wastes_nothing(stage, group)
        conformance.test_the_same_rules_hold_over_http(stage)
        conformance.test_an_answer_cut_after_any_token_resumes_to_the_uncut_one(stage)
    figures["cases"] = len(trials)


def _sizes(run):
    return {} if run.trial else WIDE


def _check_answers(run, figures, folder, backend, *flags):
    """Check greedy answers under load, with chunked prefill, preemption, prefix caching and cancelled calls."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chance, count = np.random.default_rng(0), 4 if run.trial else 32
    stem = chance.integers(8, 256, 70).tolist()
    prompts = [stem[: chance.integers(70)] + chance.integers(8, 256, 9).tolist() for _ in range(count)]
    limits = "--step-tokens", 64, "--kv-cache-tokens", 1024, "--max-running", 16
    with serving(folder, *run.server_flags, *limits, *flags) as server, ThreadPoolExecutor(count) as pool:
        require_no_fallback(server.log.splitlines())
        found = describe(server).backend
        assert run.trial or found == backend, f"the back end is {found}, not {backend}"

        def ask(prompt):
            sampling = {"temperature": 0, "repetition_penalty": PENALTY}
            start = {
                "tokens": {"ids": prompt},
                "sampling": sampling,
                "stopping": {"max_tokens": 40, "ignore_eos": True},
            }
            Stream(server, **start).read(2).call.cancel()
            return generate(server, **start)

        replies = list(pool.map(ask, prompts))
        server.wait_until_idle()
    assert [(reply.reason, len(reply.tokens)) for reply in replies] == [("MAX_TOKENS", 40)] * count
    gaps = [_gap(reference, prompt, reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    figures["largest gap to the best token"] = max(gaps)
    assert max(gaps) < NEAR_TIE, "a token is not the one that transformers would choose"


@torch.no_grad()
def _gap(model, prompt, output):
    tokens = torch.tensor([prompt + output])
    logits, penalize = model(tokens).logits, transformers.RepetitionPenaltyLogitsProcessor(PENALTY)
    rows = torch.cat([penalize(tokens[:, :end], logits[:, end - 1]) for end in range(len(prompt), tokens.shape[1])])
    return float(((rows.amax(1) - rows[range(len(output)), output]) / rows.std(1)).max())
