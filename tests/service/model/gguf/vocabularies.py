"""The keys of small GGUF vocabularies, as `read_vocabulary` takes them."""

import gguf
from tokenizers import pre_tokenizers

from service.model.gguf.token_list import TokenType
from service.model.gguf.vocabulary import read_vocabulary
from stopping import Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = map(int, TokenType)
BOS, END_OF_TEXT, START, END, THINK = range(5)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ("h e", "l l", "he ll", "hell o", "1 2", "12 3", "123 4", "< /", "</ s", "</s >", "Ã ©", "Ċ Ċ")


def keys(template, given):
    """A value of None leaves its key out."""
    named = {f"tokenizer.ggml.{name}": value for name, value in given.items()} | {"tokenizer.chat_template": template}
    return {key: value for key, value in named.items() if value is not None}


def byte_level(template=CHATML, typed=None, more=(), **changes):
    """`typed` gives some tokens another type, and `more` are spellings and types that go last."""
    listed = [
        (spelling, CONTROL) for spelling in ("<|begin_of_text|>", "<|end_of_text|>", "<|im_start|>", "<|im_end|>")
    ]
    plain = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES), "world"]
    listed += [("<think>", USER_DEFINED), *((spelling, NORMAL) for spelling in plain), *more]
    usual = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": [spelling for spelling, _ in listed],
        "token_type": [(typed or {}).get(token, kind) for token, (_, kind) in enumerate(listed)],
        "merges": list(MERGES),
        "bos_token_id": BOS,
        "eos_token_id": END,
    }
    return keys(template, usual | changes)


def sentencepiece(template=None, **changes):
    pieces = {"▁▁": -1e9, "▁▁▁": -1e9, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁": -4.0, "a": -5.0, "b": -6.0, "c": -7.0}
    first = ["<unk>", "<s>", "</s>", "[INST]", *(f"<0x{value:02X}>" for value in range(256))]
    usual = {
        "model": "llama",
        "tokens": [*first, *pieces],
        "token_type": [UNKNOWN, *[CONTROL] * 3, *[BYTE] * 256, *[NORMAL] * len(pieces)],
        "scores": [*[0.0] * len(first), *pieces.values()],
    }
    return keys(template, usual | changes)


def read(metadata, chat_template=None):
    checkpoint = read_vocabulary(metadata, {}, chat_template)
    return checkpoint, Vocabulary.from_tokenizer(checkpoint.tokenizer, len(metadata["tokenizer.ggml.tokens"]))


def write_keys(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def read_keys(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
