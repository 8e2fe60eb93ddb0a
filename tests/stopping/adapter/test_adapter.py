"""The adapter under real transformers, on scripted, random and real checkpoints."""

import copy
import json
import math
import subprocess
import sys
from dataclasses import replace

import jsonschema
import pytest
import torch
import transformers

from stopping import (
    EosRamp,
    Format,
    Generation,
    InvalidRequest,
    Model,
    Reason,
    Reasoning,
    Repetition,
    Rules,
    TransformersAdapter,
)
from tests.running import SMOL
from tests.scripted import cases, chain, oracle, tape
from tests.stopping.playing import allowed, drive

pytestmark = pytest.mark.filterwarnings("ignore:.*(ordinary prose|has room for):UserWarning")

COUNT = "One, two, three, four, five, six."
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
AS_PERSON = Format("json_schema", json.dumps(PERSON))


class Loaded:
    def __init__(self, name):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.adapter = TransformersAdapter(self.model, self.tokenizer)
        self.facts = Model.from_transformers(self.tokenizer, self.model.config, self.model.generation_config)

    def inputs(self, *prompts, **padding):
        rows = [self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        return self.tokenizer.pad({"input_ids": rows}, return_tensors="pt", **padding)

    def generate(self, *prompts, **options):
        return self.adapter.generate(**self.inputs(*prompts), **options)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("chain"))
    return Loaded(folder)


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return Loaded(tiny_llama)


def with_defaults(loaded, monkeypatch, **values):
    config = copy.deepcopy(loaded.model.generation_config)
    vars(config).update(values)
    monkeypatch.setattr(loaded.model, "generation_config", config)


def endings(outputs):
    return [(output.text, output.finish.reason.name) for output in outputs]


def test_importing_stopping_and_its_adapter_loads_no_model_library():
    code = "import sys, stopping; stopping.TransformersAdapter; print(*sys.modules)"
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert "stopping" in loaded
    assert loaded.isdisjoint({"torch", "transformers", "numba", "grpc", "trio", "service", "engine"})


def rules_of(case, ids):
    rules = dict(case.rules)
    rules["stop_token_ids"] = [ids[piece] for piece in rules.pop("stop_tokens", ())]
    if "repetition" in rules:
        rules["repetition"] = Repetition(**rules["repetition"])
    if "reasoning" in case.start:
        rules["reasoning"] = Reasoning(**case.start["reasoning"])
    if "format" in case.start:
        rules["format"] = Format("json_schema", case.start["format"]["json_schema"])
    return Rules(**rules)


def fits_a_tape(case, family):
    """Cases about a call, and not about its rules, belong to the server."""
    served = case.then or case.streams or case.status != "OK" or {"max_time_ms", "fail_on_truncation"} & set(case.rules)
    whole = all(len(piece) == 1 or piece.decode(errors="ignore").encode() == piece for piece in case.script)
    return not served and (family == "byte-level" or whole)


@pytest.mark.parametrize(
    ("family", "random_count", "landings"),
    [
        ("byte-level", 15, 6),
        pytest.param("byte-level", 150, None, marks=pytest.mark.slow),
        pytest.param("sentencepiece", 150, None, marks=pytest.mark.slow),
    ],
)
def test_the_scripted_cases_get_the_servers_answers_in_padded_batches(tmp_path, family, random_count, landings):
    every = [*cases.CORE, *cases.random_cases(0, random_count), *cases.RULES, *cases.REASONING]
    every = [case for case in (*every, *cases.LANDING[: landings and landings + 2]) if fits_a_tape(case, family)]
    # Short tapes, since a prompt is as long as the tape before it. Each ends with a row that fills the context.
    for first in range(0, len(every), 12):
        group = [*every[first : first + 12], cases.CONTEXT]
        reel = tape.build(tmp_path / str(first), [case.script for case in group], family)
        prompts = [reel.prompt(index, case.prompt_tail) for index, case in enumerate(group)]
        parts = [[] for _ in group]
        outputs = Loaded(tmp_path / str(first)).generate(
            *prompts,
            rules=[rules_of(case, reel.ids) for case in group],
            on_progress=lambda row, progress, parts=parts: parts[row].append(progress),
        )
        for case, prompt, output, streamed in zip(group, prompts, outputs, parts, strict=True):
            finish = output.finish
            assert (finish.reason.name, output.reasoning_text) == (case.reason, case.reasoning), case.name
            assert case.text in (None, output.text), case.name
            assert output.text.startswith(case.begins), case.name
            assert {name: getattr(finish, name) for name in case.finish} == case.finish, case.name
            assert [part.finish for part in streamed] == [None] * (len(streamed) - 1) + [finish], case.name
            if "format" in case.start:
                jsonschema.validate(json.loads(output.text), cases.SCHEMA)
            if case.group in ("core", "random"):
                outcome = oracle.play(case.script, case.rules, reel.length - len(prompt))
                assert list(output.tokens) == [reel.ids[piece] for piece in outcome.pieces], case.name
                shown = ["".join(part.text for part in streamed[: count + 1]) for count in range(len(streamed))]
                assert shown == (outcome.shown[1:] or [""]), case.name


def test_end_tokens_are_found_in_all_four_places(tmp_path):
    ids = chain.build(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<user>", "chat_template": tape.CHAT_TEMPLATE})
    )
    loaded = Loaded(tmp_path)
    assert loaded.facts.end_tokens == {ids[piece] for piece in (b"<eos>", b"<eom>", b"<user>", b"<eot>")}
    # transformers alone runs past the template's end token.
    assert loaded.model.generate(**loaded.inputs("<assistant>"), max_new_tokens=9).shape[1] == 10
    assert endings(loaded.generate("<assistant>", rules=Rules())) == [(COUNT, "EOS")]


def test_markers_in_the_chat_template_keep_stops_out_of_the_trace(tmp_path):
    chain.build(tmp_path, chain.QWEN3_TALK, chain.QWEN3_TEMPLATE)
    [output] = Loaded(tmp_path).generate("<assistant>\n", rules=Rules(stop_strings=["Q:"]))
    assert (output.reasoning_text, output.text, output.finish.truncated) == ("Let me see Q:", "\n\nSeven.", False)


def test_a_template_that_raises_names_no_end_token(talker, monkeypatch):
    monkeypatch.setattr(talker.tokenizer, "chat_template", "{{ raise_exception('no') }}")
    assert Model.from_transformers(talker.tokenizer, talker.model.config, None).end_tokens == {0}


def test_a_model_can_be_stated_in_place_of_the_tokenizer(talker):
    facts = replace(talker.facts, end_tokens=frozenset([talker.facts.vocabulary.pieces.index(b", three")]))
    outputs = TransformersAdapter(talker.model, facts).generate(**talker.inputs("<assistant>"), rules=Rules())
    assert endings(outputs) == [("One, two", "EOS")]


@pytest.mark.parametrize(
    "rules",
    [
        Rules(max_tokens=24, format=AS_PERSON),
        Rules(max_tokens=9, format=Format("regex", "[a-z]{3,40}!")),
        Rules(max_tokens=30, reasoning=Reasoning(open="<think>", close="[done]", max_tokens=3), format=AS_PERSON),
        Rules(max_tokens=20, min_tokens=5, eos_ramp=EosRamp(target_tokens=8, bias=10)),
    ],
)
def test_the_model_reads_the_tokens_that_the_rules_put_in_place_of_its_own(llama, rules):
    """Against a loop with no cache and no batch, on a model whose choice depends on all that it has read."""
    prompts = ["Hi<think>", "A longer prompt", "x"]
    for prompt, output in zip(prompts, llama.generate(*prompts, rules=rules), strict=True):
        start = llama.tokenizer.encode(prompt)

        def choose(position, constraint, start=start, output=output):
            logits = llama.model(torch.tensor([[*start, *output.tokens[:position]]])).logits[0, -1].detach()
            for token, bias in constraint.bias:
                logits[token] += bias
            return int(logits.masked_fill(torch.tensor(allowed(llama.facts, constraint)) == 0, -math.inf).argmax())

        played = drive(Generation(llama.facts, rules, start), choose)
        assert (played.tokens, played.text, played.finish.reason) == (output.tokens, output.text, output.finish.reason)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1}], ids=str)
def test_the_model_chooses_again_where_a_format_refuses_its_token_and_forces_none(llama, options):
    schema = {"type": "array", "items": {"enum": [1, 11, 111, 1111]}, "uniqueItems": True}
    rules = [Rules(max_tokens=30, format=Format("json_schema", json.dumps(schema))), Rules(max_tokens=30)]
    pieces, read = llama.facts.vocabulary.pieces, []

    def the_first_row_repeats(input_ids, scores):
        read.append(input_ids[0].tolist())
        for piece, bias in {b",": 120, b"1": 90, b"]": 60, b"[": 30}.items():
            scores[0, pieces.index(piece)] += bias
        return scores

    prompt = llama.tokenizer.encode("A longer prompt")
    options = options | {"logits_processor": [the_first_row_repeats]}
    unique, other = llama.generate(prompt, "Hi", rules=rules, **options)
    assert (unique.text, unique.finish.reason) == ("[1,11,111,1111]", Reason.FORMAT_COMPLETE)
    whole = [*prompt, *unique.tokens]
    steps = read[: [len(tokens) for tokens in read].index(len(whole))]
    assert steps == [whole[: len(tokens)] for tokens in steps]
    assert len(steps) > len(unique.tokens)
    assert other == llama.generate("Hi", rules=rules[1])[0]

    # A criterion is not asked about the step in which "[1,1," was refused.
    fifth = transformers.MaxLengthCriteria(len(prompt) + 5)
    assert endings(llama.generate(prompt, rules=rules[0], stopping_criteria=[fifth], **options)) == [
        ("[1,11", "CANCELLED")
    ]


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 1.5}, {"use_cache": False}],
    ids=str,
)
def test_with_no_rule_in_play_the_tokens_are_transformers_own(llama, options):
    inputs = llama.inputs("One", "A longer prompt")
    torch.manual_seed(1)
    plain = llama.model.generate(**inputs, max_new_tokens=8, eos_token_id=None, **options)
    torch.manual_seed(1)
    outputs = llama.adapter.generate(**inputs, rules=Rules(max_tokens=8, ignore_eos=True), **options)
    assert [list(output.tokens) for output in outputs] == plain[:, -8:].tolist()


def test_sampled_json_always_lands(llama):
    torch.manual_seed(0)
    outputs = llama.generate(*["Hi"] * 6, rules=Rules(max_tokens=30, format=AS_PERSON), do_sample=True, top_k=2)
    assert len({output.text for output in outputs}) > 1
    for output in outputs:
        jsonschema.validate(json.loads(output.text), PERSON)
        assert 0 < output.finish.overruled_tokens <= len(output.tokens) <= 30


def test_padding_may_be_on_either_side(talker):
    inputs = talker.inputs("<assistant>", "a long prompt @", padding_side="right")
    outputs = talker.adapter.generate(**inputs, rules=Rules(stop_strings=["three", "ck tu"]))
    assert endings(outputs) == [("One, two, ", "STOP_STRING"), ("Tick tock. Ta", "STOP_STRING")]


def test_the_model_runs_no_step_after_the_last_row_has_ended(talker):
    steps = []
    with talker.model.register_forward_hook(lambda *_: steps.append(1)):
        assert endings(talker.generate("@", rules=Rules(max_tokens=0))) == [("", "MAX_TOKENS")]
        assert not steps
        talker.generate("@", "<assistant>", rules=Rules(stop_strings=["Tack", "two"]))
    assert len(steps) == 3


def test_a_cut_output_resumes_to_the_uncut_one(talker):
    rules, prompts = Rules(stop_strings=["<end>"], max_tokens=4, resumable=True), ["U", "<assistant>"]
    first = talker.generate(*prompts, rules=rules)
    assert (first[0].text, first[0].finish.held_text) == ("café ", "<")
    second = talker.generate(*prompts, rules=rules, resume=[output.finish.snapshot for output in first])
    assert endings(second) == [("", "STOP_STRING"), (COUNT.removeprefix(first[1].text), "EOS")]


def test_the_checkpoints_own_lengths_and_stops_cut_nothing(talker, monkeypatch):
    comma = talker.facts.vocabulary.pieces.index(b", two")
    lengths = {"max_new_tokens": 2, "max_length": 3, "min_new_tokens": 50, "min_length": 50, "max_time": 1e-9}
    stops = {"stop_strings": ["two"], "eos_token_id": comma, "forced_eos_token_id": 0}
    with_defaults(talker, monkeypatch, **lengths, **stops, return_dict_in_generate=True)
    assert endings(talker.generate("<assistant>", rules=Rules(max_tokens=7))) == [(COUNT, "EOS")]


def test_a_callers_criteria_end_rows_as_truncated(talker):
    def second_row(input_ids, scores):
        return torch.tensor([False, True])

    outputs = talker.generate("<assistant>", "@", rules=Rules(), stopping_criteria=[second_row])
    assert endings(outputs) == [(COUNT, "EOS"), ("Tick", "CANCELLED")]
    late = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(-1)])
    assert endings(talker.generate("x", "@", rules=Rules(), stopping_criteria=late)) == [("", "EOS"), ("Tick", "TIME")]
    assert endings(talker.generate("@", rules=Rules(), stopping_criteria=[lambda *_: True])) == [("Tick", "CANCELLED")]


def test_a_callers_processors_come_before_the_rules(talker):
    suppress = transformers.SuppressTokensLogitsProcessor([talker.facts.vocabulary.pieces.index(b"Tick")])
    assert endings(talker.generate("@", rules=Rules(), logits_processor=[suppress])) == [("~", "EOS")]
    with pytest.raises(InvalidRequest, match="leave no token"):
        talker.generate("@", rules=Rules(format=Format("regex", "#")), suppress_tokens=talker.tokenizer.encode("#"))


def test_logits_that_are_not_finite_are_an_error_and_never_an_ending(talker):
    with pytest.raises(RuntimeError, match="not finite"):
        talker.generate("N", rules=Rules())


def test_a_risky_stop_is_obeyed_with_a_warning(talker):
    with pytest.warns(UserWarning, match="the stop string ',' is common"):
        assert endings(talker.generate("<assistant>", rules=Rules(stop_strings=[","]))) == [("One", "STOP_STRING")]


REFUSED = {
    "max_new_tokens": (5, "Rules.max_tokens"),
    "max_length": (5, "Rules.max_tokens"),
    "min_new_tokens": (5, "Rules.min_tokens"),
    "eos_token_id": (5, "Rules.stop_token_ids"),
    "stop_strings": (["x"], "Rules.stop_strings"),
    "max_time": (1, "MaxTimeCriteria"),
    "streamer": (object(), "on_progress"),
    "generation_config": (object(), "as keywords"),
    "num_beams": (2, "beam search"),
    "assistant_model": (object(), "assisted decoding"),
    "prompt_lookup_num_tokens": (3, "assisted decoding"),
    "num_return_sequences": (2, "repeat the row"),
    "cache_implementation": ("paged", "no stopping criteria"),
    "inputs_embeds": (object(), "the options are do_sample"),
    "resume": ([None, None], "each of the 1 rows"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_cannot_be_right_is_refused_by_name(talker, name):
    value, way_out = REFUSED[name]
    with pytest.raises(InvalidRequest, match=f"^{name} .*{way_out}"):
        talker.generate("@", rules=Rules(max_tokens=1), **{name: value})


def test_a_checkpoint_that_asks_for_beams_is_refused_until_they_are_switched_off(talker, monkeypatch):
    with_defaults(talker, monkeypatch, num_beams=4)
    with pytest.raises(InvalidRequest, match=r"in model\.generation_config.*pass num_beams=1"):
        talker.generate("<assistant>", rules=Rules())
    assert endings(talker.generate("<assistant>", rules=Rules(), num_beams=1)) == [(COUNT, "EOS")]


def test_bad_inputs_are_refused_with_their_cause(talker):
    ids, rules = torch.tensor([[9, 9], [9, 9]]), Rules(max_tokens=1)
    for arguments, cause in [
        (([[9]],), "must be a tensor"),
        ((ids[0],), "must be a tensor"),
        ((ids,), "attention_mask is missing"),
        ((ids, ids[:1]), "input_ids' shape"),
        ((ids, torch.tensor([[1, 1], [0, 0]])), "row 1: the prompt has 0 tokens"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            talker.adapter.generate(*arguments, rules=rules)


def test_models_that_cannot_be_driven_are_refused(talker):
    t5 = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    with pytest.raises(InvalidRequest, match="encoder-decoder"):
        TransformersAdapter(transformers.T5ForConditionalGeneration(t5), talker.tokenizer)
    with pytest.raises(InvalidRequest, match="AutoModelForCausalLM"):
        TransformersAdapter(talker.model.model, talker.tokenizer)
    with pytest.raises(InvalidRequest, match="fast tokenizer"):
        TransformersAdapter(talker.model, talker.tokenizer.backend_tokenizer)
    with pytest.raises(InvalidRequest, match="max_position_embeddings"):
        Model.from_transformers(talker.tokenizer, transformers.MambaConfig(vocab_size=300), None)


def test_a_vocabulary_of_another_size_is_refused(talker, llama):
    with pytest.raises(InvalidRequest, match="logits but the vocabulary has"):
        TransformersAdapter(talker.model, llama.facts).generate(**talker.inputs("@"), rules=Rules())


@pytest.mark.slow
def test_a_static_cache_gives_the_same_tokens(llama):
    rules = Rules(max_tokens=24, format=AS_PERSON)
    static = llama.generate("Hi", "A longer one", rules=rules, cache_implementation="static")
    assert static == llama.generate("Hi", "A longer one", rules=rules)


@pytest.mark.slow
def test_gpt2_stops_inside_a_token_and_outlives_a_row_that_fills_its_context():
    gpt2 = Loaded("openai-community/gpt2")
    full = gpt2.tokenizer.encode(" a") * 1022
    outputs = gpt2.generate("One, two, three,", full, rules=Rules(stop_strings=["ve, si"], max_tokens=8))
    assert endings(outputs) == [(" four, fi", "STOP_STRING"), (" a a", "CONTEXT")]


@pytest.mark.slow
def test_a_real_chat_model_ends_its_turn_and_lands_its_json():
    smol = Loaded(SMOL)
    questions = ["What is the capital of France? Answer in one word.", "Describe Ada Lovelace as JSON."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = smol.tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    word, person = smol.adapter.generate(**inputs, rules=[Rules(max_tokens=20), Rules(max_tokens=14, format=AS_PERSON)])
    assert ("Paris" in word.text, word.finish.reason) == (True, Reason.EOS)
    jsonschema.validate(json.loads(person.text), PERSON)
    assert person.finish.landed


def test_a_time_criterion_lands_a_document_and_having_none_gets_a_warning(talker):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    rules = Rules(format=Format("json_schema", json.dumps(schema)), land_on_time=True, max_tokens=30)

    class OnlyFirstRow(transformers.MaxTimeCriteria):
        def __call__(self, input_ids, scores, **_):
            return torch.tensor([True, False])

    cut, other = talker.generate("J", "J", rules=rules, stopping_criteria=[OnlyFirstRow(0)])
    jsonschema.validate(json.loads(cut.text), schema)
    assert (cut.finish.reason, cut.finish.landed) == (Reason.TIME, True)
    assert other.finish.reason is not Reason.TIME
    with pytest.warns(UserWarning, match="land_on_time has no time to keep"):
        talker.generate("J", rules=rules)
