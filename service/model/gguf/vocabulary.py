"""The tokenizer, chat template, end tokens and default sampling that a GGUF file's keys describe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from service.errors import CannotStart
from service.model.chat import ChatTemplate
from service.model.checkpoint import TOOL_USE, Checkpoint, GgufFacts, operators_template
from service.model.gguf.pretokenizers import PRE, PRE_TOKENIZERS, PreTokenizer, likeliest_name
from service.model.gguf.token_list import (
    TOKENS,
    TokenList,
    TokenType,
    optional,
    optional_list,
    read_spellings,
    read_token_list,
)
from service.model.gguf.tokenizer import (
    MERGES,
    SCORES,
    byte_level_tokenizer,
    put_around_texts,
    restore_user_defined,
    sentencepiece_tokenizer,
)
from stopping.end_tokens import Seams, find_seams
from stopping.errors import excerpt

MODEL, TEMPLATE_KEY = "tokenizer.ggml.model", "tokenizer.chat_template"
ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
BOS, EOS, EOT, EOM, PAD = (f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "eot", "eom", "padding"))
# Each key, by its template variable. The misspelling "seperator" is GGUF's own.
_NAMED = {
    "bos_token": BOS,
    "eos_token": EOS,
    "pad_token": PAD,
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "sep_token": "tokenizer.ggml.seperator_token_id",
    "mask_token": "tokenizer.ggml.mask_token_id",
}
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_OTHER_SAMPLING = ("mirostat", "xtc_probability", "penalty_last_n", "sequence")


def read_vocabulary(metadata: Mapping[str, Any], config: dict[str, Any], chat_template: str | None) -> Checkpoint:
    """`chat_template` is the operator's, which takes the place of the file's own. Raises `CannotStart`."""
    spellings = read_spellings(metadata)
    pre, assumed = _read_pre_tokenizer(metadata, spellings)
    given = {key: t for key in (*_NAMED.values(), EOT, EOM) if (t := optional(metadata, key, int)) is not None}
    ids = {key: token for key, token in given.items() if 0 <= token < len(spellings)}
    if pre is None:
        usual = {BOS: (1, "<s>"), EOS: (2, "</s>")}
        ids = {key: at for key, (at, spelling) in usual.items() if spelling in spellings[at : at + 1]} | ids
    before = _added_token(metadata, ADD_BOS, BOS, ids, default=pre is None or pre.adds_bos)
    after = _added_token(metadata, ADD_EOS, EOS, ids, default=False)

    named = {name: spellings[ids[key]] for name, key in _NAMED.items() if key in ids}
    template = _read_template(metadata, named) if chat_template is None else operators_template(chat_template, named)
    if template and before is not None:
        template = _opening_with_bos(template, named)
    tokenizer, tokens = _read_tokenizer(metadata, pre, set(ids.values()), template)
    put_around_texts(tokenizer, before, after)

    facts = GgufFacts(
        end_tokens={key: given[key] for key in (EOS, EOT, EOM) if key in given},
        spelled_ends=tuple(tokens.ends),
        retyped=tuple(tokens.retyped),
        assumed_pre_tokenizer=assumed,
        appends_eos=after is not None,
        unused_sampling=tuple(key for name in _OTHER_SAMPLING if metadata.get(key := f"general.sampling.{name}")),
        sampling_keys=_SAMPLING,
    )
    own = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    config = config | {name: ids[key] for name, key in own.items() if key in ids}
    return Checkpoint(config, _read_sampling(metadata), tokenizer, ids.get(EOS), template, gguf=facts)


def _read_pre_tokenizer(metadata: Mapping[str, Any], spellings: list[str]) -> tuple[PreTokenizer | None, str | None]:
    """The pre-tokenizer, or None for SentencePiece, and the name that was guessed if the file gives none."""
    model = optional(metadata, MODEL, str)
    if model == "llama":
        return None, None
    if model != "gpt2":
        shown = "missing" if model is None else excerpt(model)
        raise CannotStart(f"{MODEL} is {shown}, and only 'gpt2' and 'llama' are read: serve the model's safetensors")
    name = optional(metadata, PRE, str)
    if not name or name == "default":
        return PRE_TOKENIZERS[assumed := likeliest_name(spellings)], assumed
    if name not in PRE_TOKENIZERS:
        raise CannotStart(
            f"{PRE} is {excerpt(name)}, a way to split text that this server does not know: serve the model's "
            "safetensors, with --quantize for a GGUF file's speed"
        )
    return PRE_TOKENIZERS[name], None


def _added_token(metadata: Mapping[str, Any], switch: str, key: str, ids: dict[str, int], default: bool) -> int | None:
    wanted = optional(metadata, switch, bool)
    if wanted and key not in ids:
        name = key.removeprefix("tokenizer.ggml.").removesuffix("_token_id")
        raise CannotStart(
            f"{switch} is true, but {key} names none of the tokens: "
            f"run gguf-new-metadata FILE NEW_FILE --special-token-by-id {name} ID"
        )
    return ids.get(key) if wanted or (wanted is None and default) else None


def _read_template(metadata: Mapping[str, Any], named: dict[str, str]) -> ChatTemplate | None:
    source, for_tools = optional(metadata, TEMPLATE_KEY, str), optional(metadata, f"{TEMPLATE_KEY}.{TOOL_USE}", str)
    try:
        return ChatTemplate(source, named, for_tools) if source else None
    except CannotStart as error:
        raise CannotStart(f"{TEMPLATE_KEY}: {error}; give another with --chat-template") from None


def _opening_with_bos(template: ChatTemplate, named: dict[str, str]) -> ChatTemplate:
    """llama.cpp puts the BOS before a chat too, so a template that was written for it may leave that out."""

    def source(of: ChatTemplate) -> str:
        text, bos = of.program.source, named["bos_token"]
        chat = of.render_history([("user", "probe-question")])
        has_it = chat.lstrip().startswith(bos) if chat else "bos_token" in text or bos in text
        # Jinja drops the newline after a comment, and the template still begins a line, whose indent is dropped too.
        return text if has_it else "{{ bos_token }}{# #}\n" + text

    for_tools = None if template.for_tools is template else source(template.for_tools)
    opening = ChatTemplate(source(template), named, for_tools)
    opening.tool_source_fault = template.tool_source_fault
    return opening


def _read_tokenizer(
    metadata: Mapping[str, Any], pre: PreTokenizer | None, named: set[int], template: ChatTemplate | None
) -> tuple[Tokenizer, TokenList]:
    seams = find_seams(template.render_history) if template else Seams("", "", "", "")
    written = "\0".join((*seams, template.program.source, template.for_tools.program.source)) if template else ""
    closer = seams.after_last.strip()
    if pre is not None:
        if (merges := optional_list(metadata, MERGES, str)) is None:
            raise CannotStart(f"{MERGES} is missing: convert the model again, with its tokenizer.json")
        known = set(merges)
        tokens = read_token_list(
            metadata, named, closer, written, lambda s: not known.isdisjoint(map(" ".join, _splits(s)))
        )
        return byte_level_tokenizer(tokens, merges, pre), tokens
    pieces = set(metadata[TOKENS])
    tokens = read_token_list(metadata, named, closer, written, lambda s: any(map(pieces.issuperset, _splits(s))))
    scores = optional_list(metadata, SCORES, float, len(tokens.spellings)) or [0.0] * len(tokens.spellings)
    if is_gemma := metadata.get("general.architecture") == "gemma3":
        restore_user_defined(tokens, scores)
    stated = optional(metadata, "tokenizer.ggml.add_space_prefix", bool)
    space_first = not is_gemma if stated is None else stated
    # Mistral's templates write the space that follows a special token, and the model was trained on only one.
    writes_space = any(f"{spelling} " in "\0".join(seams) for spelling in tokens.of_types({TokenType.CONTROL}))
    return sentencepiece_tokenizer(tokens, scores, space_first, doubles_space=not writes_space), tokens


def _splits(spelling: str) -> list[tuple[str, str]]:
    return [(spelling[:at], spelling[at:]) for at in range(1, len(spelling))]


def _read_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The file's sampling defaults, under the names that generation_config.json uses."""
    values = {}
    for name, key in _SAMPLING.items():
        if (value := optional(metadata, key, float)) is not None:
            # In llama.cpp, a temperature below zero is greedy, and such a top-k is off.
            values[name] = max(value, 0) if name in ("temperature", "top_k") else value
    if metadata.get("general.sampling.penalty_last_n") == 0:
        values.pop("repetition_penalty", None)
    return values
