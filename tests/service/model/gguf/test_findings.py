"""A GGUF file's end tokens under the classic faults, and the commands that cure them."""

import re
import shlex
import sys
from importlib import import_module

import pytest

from service.commands.doctor import KINDS
from service.model.findings import end_token_sources, static_findings, static_notes
from tests.service.model.gguf.vocabularies import (
    BOS,
    CHATML,
    CONTROL,
    END,
    END_OF_TEXT,
    NORMAL,
    USER_DEFINED,
    byte_level,
    read,
    read_keys,
    sentencepiece,
    write_keys,
)

TOKENS = byte_level()["tokenizer.ggml.tokens"]
WORD, LAST = TOKENS.index("hello"), len(TOKENS)
CLOSING_WITH_EOS = CHATML.replace("<|im_end|>", "{{ eos_token }}")
FAULTS = {
    "the base model's eos": (byte_level(eos_token_id=END_OF_TEXT), ["turn-closer-missing"]),
    "eos out of range": (byte_level(eos_token_id=9999), ["no-such-token", "turn-closer-missing"]),
    "eot out of range": (byte_level(eot_token_id=9999), ["no-such-token"]),
    "eos is bos": (byte_level(CLOSING_WITH_EOS, eos_token_id=BOS), ["end-token-is-bos"]),
    "eos is a word": (byte_level(eos_token_id=WORD), ["ordinary-token", "turn-closer-missing"]),
    "no eos": (byte_level(eos_token_id=None), ["turn-closer-missing"]),
    "no eos or template": (byte_level(None, eos_token_id=None), ["end-token-missing"]),
    "no pre-tokenizer": (byte_level(pre=None), ["no-pre-tokenizer"]),
}


def kinds(metadata):
    return [finding.kind for finding in static_findings(*read(metadata))]


def after_running(advice, metadata, folder, monkeypatch):
    """The keys of the file that the `gguf` package's command leaves."""
    paths = {"FILE": folder / "old.gguf", "NEW_FILE": folder / "new.gguf"}
    write_keys(paths["FILE"], metadata)
    command = shlex.split(re.search(r"run (gguf-[^,]+)", advice)[1])
    monkeypatch.setattr(sys, "argv", [*(str(paths.get(word, word)) for word in command), "--force"])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    import_module("gguf.scripts." + command[0].replace("-", "_")).main()
    return read_keys(paths["NEW_FILE" if "NEW_FILE" in command else "FILE"])


def test_each_end_token_is_listed_with_the_keys_that_name_it():
    metadata = byte_level(more=[("<a>", CONTROL), ("<b>", CONTROL)], eot_token_id=LAST, eom_token_id=LAST + 1)
    assert end_token_sources(*read(metadata)) == {
        END_OF_TEXT: ("tokenizer.ggml.tokens",),
        END: ("tokenizer.ggml.eos_token_id", "chat template"),
        LAST: ("tokenizer.ggml.eot_token_id",),
        LAST + 1: ("tokenizer.ggml.eom_token_id",),
    }
    assert not kinds(metadata)


def test_an_end_tokens_spelling_ends_nothing_where_it_is_ordinary_text():
    assert TOKENS.index("</s>") not in end_token_sources(*read(byte_level()))
    assert list(end_token_sources(*read(sentencepiece()))) == [2]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_its_command_cures_it(fault, tmp_path, monkeypatch):
    metadata, expected = FAULTS[fault]
    assert kinds(metadata) == expected
    assert set(expected) <= set(KINDS)
    assert END in end_token_sources(*read(metadata))
    found = static_findings(*read(metadata))
    assert not any("json" in finding.problem + finding.fix for finding in found)
    assert not kinds(after_running(found[0].fix, metadata, tmp_path, monkeypatch))


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
@pytest.mark.parametrize("closer", ["<|im_end|>", "<over>"])
def test_a_closing_token_that_is_typed_as_text_is_reported_and_still_ends_an_answer(closer, kind):
    tokens = [closer if token == END else spelling for token, spelling in enumerate(TOKENS)]
    template = CHATML.replace("<|im_end|>", closer)
    metadata = byte_level(template, typed={END: kind}, tokens=tokens, eos_token_id=END_OF_TEXT)
    assert kinds(metadata) == ["turn-closer-missing", "turn-closer-not-special"]
    assert END in end_token_sources(*read(metadata))


def test_a_file_in_which_nothing_ends_an_answer_is_reported():
    tokens = [spelling.replace("end", "x") for spelling in TOKENS]
    assert kinds(byte_level(None, tokens=tokens, eos_token_id=None)) == ["no-end-token"]


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        (byte_level(padding_token_id=END), "is also the pad token"),
        (byte_level(bos_token_id=END), "is also the BOS token"),
        (byte_level(None), "has no tokenizer.chat_template"),
        (byte_level(typed={END_OF_TEXT: USER_DEFINED}), "read as control tokens: 1 '<|end_of_text|>'"),
        (byte_level() | {"general.sampling.mirostat": 2}, "sets general.sampling.mirostat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_sound_files_have_too_is_a_note(metadata, said):
    assert not kinds(metadata)
    assert said in "\n".join(static_notes(*read(metadata)))


def test_the_command_for_an_eos_after_each_prompt_switches_it_off(tmp_path, monkeypatch):
    metadata = byte_level(add_eos_token=True)
    [note] = [note for note in static_notes(*read(metadata)) if "add_eos_token" in note]
    assert read(after_running(note, metadata, tmp_path, monkeypatch))[0].tokenizer.encode("hello").ids == [WORD]
