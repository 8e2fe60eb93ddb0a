"""For `stopline doctor`: finds reasons in a LoRA adapter's files, and its base's, why it may never stop."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from service.errors import CannotStart
from service.model.asking import ask_engine
from service.model.checkpoint import AdapterFacts, Checkpoint
from service.model.files import ModelFiles
from service.model.finding import Finding, token_name
from service.model.findings import end_token_sources, turn_marks
from stopping import Vocabulary
from stopping.end_tokens import configured_end_tokens


@dataclass(frozen=True)
class AdapterReport:
    # The merged model's number of tokens.
    size: int
    findings: list[Finding]
    notes: list[str]
    # Traits that good fine-tunes have too. They are likely causes only if the model turns out not to stop.
    suspects: list[str]


def examine_adapter(files: ModelFiles, checkpoint: Checkpoint, facts: AdapterFacts) -> AdapterReport:
    """Check an adapter, which includes reading the LM head. Raises `CannotStart` if it does not fit the model."""
    # This has every token of the tokenizer, even those for which the model has no row.
    vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer)
    closer = checkpoint.tokenizer.token_to_id(turn_marks(checkpoint, vocabulary).closer)
    ending = checkpoint.tokenizer_eos if closer is None else closer
    answer = ask_engine("engine.adapters", files.adapter, files.model, *([] if ending is None else [ending]))
    if answer is None:
        raise CannotStart(f"{files.adapter} could not be compared with {files.model}: try `stopline serve` on them")
    merged = json.loads(answer)
    findings: list[Finding] = []
    notes: list[str] = merged["notes"]
    for token, trained, alike in merged["rows"]:
        findings += _untrained(checkpoint, facts, vocabulary, token, trained, alike)
    if rowless := [token for token in facts.added_tokens if token >= merged["size"]]:
        chat = checkpoint.template and checkpoint.template.render_history([("user", "?"), ("assistant", ".")])
        written = checkpoint.tokenizer.encode(chat or "", add_special_tokens=False).ids
        needed = [token for token in rowless if token in written or token in end_token_sources(checkpoint, vocabulary)]
        problem = f"the adapter's tokenizer adds {token_name((needed or rowless)[0], vocabulary)}, which has no weights"
        if needed:
            fix = "resize the embeddings before training, and save the adapter with save_embedding_layers=True"
            findings.append(Finding("added-token-not-saved", f"{problem}, though every chat needs it", fix))
        else:
            notes.append(f"{problem}: a prompt that has it is refused")
    suspects = [*_suspects(checkpoint, facts, vocabulary, ending)]
    return AdapterReport(merged["size"], findings, notes + suspects, suspects)


def _untrained(
    checkpoint: Checkpoint, facts: AdapterFacts, vocabulary: Vocabulary, token: int, trained: bool, alike: int
) -> Iterator[Finding]:
    # A tokenizer may give the base's own end token a new spelling.
    inherited = [facts.base_eos, *(t for named in configured_end_tokens(checkpoint.config, {}).values() for t in named)]
    if token in facts.added_tokens and token not in inherited and not trained:
        cause = "which the adapter added, but its row in the head was not trained"
    elif alike:
        others = f"{alike:,} other token{'s' * (alike > 1)}"
        cause = f"whose row in the head is nearly that of {others}, as happens to tokens that were never trained"
    else:
        return
    fix = "train again with modules_to_save=['embed_tokens', 'lm_head']"
    if facts.base_eos not in (None, token):
        fix += f", or with a template that ends a turn with the base's {token_name(facts.base_eos or 0, vocabulary)}"
    problem = f"answers should end with {token_name(token, vocabulary)}, {cause}: the model cannot single it out"
    yield Finding("end-token-untrained", problem, fix)


def _suspects(checkpoint: Checkpoint, facts: AdapterFacts, vocabulary: Vocabulary, ending: int | None) -> Iterator[str]:
    if ending is not None and ending == facts.pad:
        yield (
            f"the end token {token_name(ending, vocabulary)} is also the tokenizer's pad_token, and a collator that "
            "masks padding by id, as DataCollatorForLanguageModeling does, takes it out of the labels: train with "
            "another pad_token"
        )
    if checkpoint.template and not facts.has_template:
        yield (
            "the adapter has no chat template, so the base's is used: if it was trained on another format, give that "
            "with --chat-template"
        )
