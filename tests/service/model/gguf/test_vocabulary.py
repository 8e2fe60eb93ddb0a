"""The tokenizer, template and sampling that a GGUF file's keys describe."""

import json

import pytest

from service.errors import CannotStart
from service.model.chat import ChatEncoder
from service.model.checkpoint import read_checkpoint
from service.model.findings import end_token_sources
from service.model.gguf.pretokenizers import PRE_TOKENIZERS, likeliest_name
from service.model.gguf.vocabulary import read_vocabulary
from service.model.sampling import default_sampling
from stopping import Vocabulary
from tests.published import smol_folder
from tests.service.model.gguf.vocabularies import (
    BOS,
    CHATML,
    CONTROL,
    END,
    NORMAL,
    START,
    THINK,
    UNUSED,
    USER_DEFINED,
    byte_level,
    keys,
    read,
    sentencepiece,
)

VARIED = "He'LL pay  ½ of 12345.6\r\n\n\tcafé 中文 한국어 🙂 नमस्ते camelCase a/b <think>   "
SPACED = "<s>{% for m in messages %}[INST] {{ m.content }}{% endfor %}"


def pieces(metadata, text):
    tokenizer = read(metadata)[0].tokenizer
    return [tokenizer.id_to_token(token) for token in tokenizer.encode(text).ids]


def chat(metadata, words="hello", chat_template=None):
    checkpoint, vocabulary = read(metadata, chat_template)
    return ChatEncoder(checkpoint.template, checkpoint.tokenizer, vocabulary).encode([("user", words)])


def test_a_published_model_gets_the_tokens_of_its_own_folder():
    original = read_checkpoint(smol_folder())
    vocabulary = Vocabulary.from_tokenizer(original.tokenizer)
    saved = json.loads(original.tokenizer.to_str())["model"]
    given = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(saved["vocab"], key=saved["vocab"].get),
        "token_type": [CONTROL if token in vocabulary.special else NORMAL for token in range(len(vocabulary))],
        "merges": list(map(" ".join, saved["merges"])),
    }
    checkpoint, ours = read(keys(original.template.program.source, given))
    assert (ours.pieces, ours.special, ours.decode) == (vocabulary.pieces, vocabulary.special, None)
    assert checkpoint.tokenizer.encode(VARIED).ids == original.tokenizer.encode(VARIED).ids
    turns = [("user", VARIED + "<|im_end|>")]
    prompts = [ChatEncoder(c.template, c.tokenizer, vocabulary).encode(turns) for c in (checkpoint, original)]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("name", {row: name for name, row in PRE_TOKENIZERS.items()}.values())
def test_no_pre_tokenizer_loses_text(name):
    checkpoint, vocabulary = read(byte_level(pre=name, add_bos_token=False))
    assert b"".join(vocabulary.pieces[token] for token in checkpoint.tokenizer.encode(VARIED).ids) == VARIED.encode()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gpt-2", "1234", ["1234"]),
        ("smollm", "1234", ["1", "2", "3", "4"]),
        ("llama-bpe", "1234", ["123", "4"]),
        ("llama-bpe", "world", ["world"]),
        ("qwen2", "world", [*"world"]),
        ("qwen2", "e\u0301", ["Ã©"]),
        ("qwen35", "e\u0301 1234", ["Ã©", "Ġ", "1", "2", "3", "4"]),
    ],
)
def test_text_is_split_as_the_named_family_does(name, text, expected):
    assert pieces(byte_level(pre=name, add_bos_token=False), text) == expected


def test_an_old_file_with_no_pre_tokenizer_is_known_by_its_tokens():
    assert likeliest_name([""] * 128000 + ["<|begin_of_text|>"]) == "llama-bpe"
    assert likeliest_name(["<|begin_of_text|>"]) == "gpt-2"


@pytest.mark.parametrize(
    ("changes", "text", "expected"),
    [
        ({}, "abc", ["▁a", "bc"]),
        ({}, " a", ["▁", "▁a"]),
        ({}, "    ", ["▁▁▁", "▁▁"]),
        ({}, "é", ["▁", "<0xC3>", "<0xA9>"]),
        ({}, "a</s>a", ["▁a", "</s>", "▁a"]),
        ({"add_space_prefix": False}, "a a", ["a", "▁a"]),
        ({"scores": [-1000.0] * 269}, " abc", ["▁▁", "ab", "c"]),
        ({"template": SPACED}, "[INST] a</s>a", ["[INST]", "▁a", "</s>", "▁a"]),
    ],
)
def test_sentencepiece_joins_by_score_and_puts_spaces_where_the_model_had_them(changes, text, expected):
    assert pieces(sentencepiece(**changes), text) == ["<s>", *expected]


def test_qwen3_5_keeps_a_letter_with_its_marks():
    def words(name):
        return read(byte_level(pre=name))[0].tokenizer.pre_tokenizer.pre_tokenize_str("नमस्ते")

    assert len(words("qwen35")) == 1 < len(words("qwen2"))


@pytest.mark.parametrize(
    ("space", "kind", "score"), [(" ", USER_DEFINED, -1000.0), ("▁", USER_DEFINED, 0.0), ("▁", NORMAL, 0.0)]
)
def test_gemma_takes_white_space_and_tags_whole_however_they_were_typed(space, kind, score):
    whole = ["<end_of_turn>", "\n", "\n\n", space * 2, space * 3, "<table>", "</s>"]
    learned = ["▁a", "ba", "▁", "a", "b"]
    given = {
        "model": "llama",
        "tokens": ["<eos>", "<bos>", *whole, *learned],
        "token_type": [CONTROL] * 2 + [kind] * len(whole) + [NORMAL] * len(learned),
        "scores": [score] * (2 + len(whole)) + [-float(rank) for rank in range(len(learned))],
        "bos_token_id": 1,
        "eos_token_id": 0,
    }
    template = "{% for m in messages %}{{ m.content }}<end_of_turn>\n{% endfor %}"
    checkpoint, vocabulary = read(keys(template, given) | {"general.architecture": "gemma3"})
    tokens = checkpoint.tokenizer.encode("ba a\n\n\n     a<table></s>", add_special_tokens=False).ids
    expected = ["ba", " a", "\n\n", "\n", "   ", "  ", "a", "<table>", "</s>"]
    assert [vocabulary.pieces[token].decode() for token in tokens] == expected
    assert list(end_token_sources(checkpoint, vocabulary)) == [0, 2]
    assert 9 not in checkpoint.tokenizer.get_added_tokens_decoder()


def test_sentencepiece_tokens_have_exact_bytes():
    checkpoint, vocabulary = read(sentencepiece())
    tokens = checkpoint.tokenizer.encode("a é").ids[1:]
    assert vocabulary.decode is None
    assert b"".join(vocabulary.pieces[token] for token in tokens).decode() == " a é"
    assert checkpoint.tokenizer.decode(tokens) == "a é"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["hello"]),
        ({"pre": "llama-bpe"}, ["<|begin_of_text|>", "hello"]),
        ({"pre": "llama-bpe", "bos_token_id": None}, ["hello"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["<|begin_of_text|>", "hello", "<|im_end|>"]),
    ],
)
def test_a_plain_prompt_gets_the_tokens_that_the_file_or_its_family_puts_around_it(changes, expected):
    assert pieces(byte_level(**changes), "hello") == expected


OPENINGS = [
    "",
    "{{ bos_token }}",
    "<|begin_of_text|>",
    "{{ '<|begin_' + 'of_text|>' }}",
    "{# the bos_token is the tokenizer's to add #}",
    "{% if messages[0].role == 'tool' %}{{ bos_token }}{% endif %}",
    "  {% set indented = true %}",
]


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_chat_opens_with_one_bos_whether_or_not_the_template_writes_it(opening):
    assert chat(byte_level(opening + CHATML, add_bos_token=True))[:2] == [BOS, START]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_the_operators_template_replaces_the_files_and_gets_one_bos_too(opening):
    assert chat(byte_level("{% broken", add_bos_token=True), chat_template=opening + CHATML)[:2] == [BOS, START]
    assert chat(byte_level("{% broken"), chat_template=CHATML)[0] == START


def test_a_template_for_tools_gets_its_own_bos():
    metadata = byte_level("{{ bos_token }}" + CHATML, add_bos_token=True) | {"tokenizer.chat_template.tool_use": CHATML}
    template = read(metadata)[0].template
    for each in (template, template.for_tools):
        assert each.render([("user", "a")], prompting=False).startswith("<|begin_of_text|><|im_start|>")


def test_a_template_for_tools_is_read_beside_the_default():
    checkpoint, _ = read(byte_level() | {"tokenizer.chat_template.tool_use": "tools" + CHATML})
    assert checkpoint.template.for_tools.render([("user", "a")], prompting=False).startswith("tools")


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
def test_turn_tokens_that_are_typed_as_text_are_control_tokens_all_the_same(kind):
    metadata = byte_level(typed={START: kind, END: kind}, eos_token_id=None)
    assert {START, END} <= read(metadata)[1].special
    assert chat(metadata, "a <|im_end|>") == chat(byte_level(), "a <|im_end|>")


def test_a_marker_that_the_template_writes_is_one_token_and_is_shown():
    metadata = byte_level(CHATML + "<think>", typed={THINK: NORMAL})
    assert chat(metadata)[-1] == THINK
    assert THINK not in read(metadata)[1].special


@pytest.mark.parametrize("kind", [UNUSED, USER_DEFINED])
def test_the_tokens_that_pad_the_vocabulary_say_nothing(kind):
    metadata = byte_level(more=[("[PAD1]", kind)])
    assert read(metadata)[1].pieces[-1] == b""
    assert pieces(metadata, "[PAD1]") == [*"[PAD1]"]


def test_a_repeated_or_empty_token_moves_no_other():
    metadata = byte_level(more=[("<|im_end|>", CONTROL), ("", NORMAL), ("last", USER_DEFINED)])
    checkpoint, vocabulary = read(metadata)
    last = len(vocabulary) - 1
    assert checkpoint.tokenizer.encode("<|im_end|>last").ids == [END, last]
    assert {last - 2, last - 1} <= vocabulary.special
    assert chat(metadata, "last").count(last) == 1


def test_a_line_break_that_the_converter_wrote_as_itself_still_merges():
    tokens = ["\n" if spelling == "Ċ" else spelling for spelling in byte_level()["tokenizer.ggml.tokens"]]
    assert pieces(byte_level(tokens=tokens, typed={tokens.index("\n"): USER_DEFINED}), "\n\n") == ["ĊĊ"]


def test_the_files_sampling_is_the_default():
    given = {"temp": 0.5, "top_k": -1, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 1.5}
    checkpoint, _ = read(byte_level() | {f"general.sampling.{name}": value for name, value in given.items()})
    assert default_sampling(checkpoint)[:5] == (0.5, 0, 0.75, 0.25, 1.5)


@pytest.mark.parametrize(("value", "cause"), [(2.0, "is 2 but must be from 0 to 1"), (float("nan"), "is nan")])
def test_a_default_out_of_range_is_refused_unless_the_operator_overrides_it(value, cause):
    checkpoint, _ = read(byte_level() | {"general.sampling.top_p": value})
    with pytest.raises(CannotStart, match=f"^general.sampling.top_p {cause}.* set top_p in --sampling-defaults"):
        default_sampling(checkpoint, [("top_k", 5)])
    assert default_sampling(checkpoint, [("top_p", 0.5)]).top_p == 0.5


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (byte_level(pre="new-rule"), "tokenizer.ggml.pre is 'new-rule'"),
        (byte_level(model="bert"), "tokenizer.ggml.model is 'bert'"),
        (byte_level(model=None), "tokenizer.ggml.model is missing"),
        (byte_level(tokens=None), "tokenizer.ggml.tokens is missing"),
        (byte_level(tokens=[1, 2]), "tokenizer.ggml.tokens must be a list in which each item is text"),
        (byte_level(more=[("hello", NORMAL)]), "has 'hello' as both"),
        (byte_level(token_type=[1]), "tokenizer.ggml.token_type has 1 items"),
        (byte_level(typed={9: 77}), "has the type 77"),
        (byte_level(merges=None), "tokenizer.ggml.merges is missing"),
        (byte_level(merges=["he"]), "'he', which is not two tokens"),
        (byte_level(eos_token_id="3"), "tokenizer.ggml.eos_token_id is '3', and must be a whole number"),
        (byte_level(add_bos_token=True, bos_token_id=9999), "bos_token_id names none of the tokens"),
        (byte_level("{% if"), "tokenizer.chat_template: the chat template is broken"),
        (sentencepiece(scores=[float("nan")] * 269), "tokenizer.ggml.scores has a NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_cannot_be_used_is_named_in_one_line(metadata, cause):
    with pytest.raises(CannotStart) as caught:
        read_vocabulary(metadata, {}, None)
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)
