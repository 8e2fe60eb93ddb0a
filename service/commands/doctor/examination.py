"""One run of the doctor: the checkpoint's files, then the running model."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field, replace

from service.commands import connection
from service.commands.doctor.call_probe import CallProbe, probe_call
from service.commands.doctor.probes import ProbeChat, Prober
from service.commands.private_server import private_settings
from service.errors import CannotStart
from service.model.adapter_findings import AdapterReport, examine_adapter
from service.model.checkpoint import Checkpoint, read_checkpoint
from service.model.files import find_files
from service.model.finding import Finding
from service.model.findings import static_findings, static_notes, turn_marks
from service.model.loaded import served_end_tokens
from service.model.sampling import default_sampling
from service.model.tool_support import tool_support
from stopline import Error
from stopping import Vocabulary


@dataclass(frozen=True)
class EndToken:
    token_id: int
    text: str
    sources: tuple[str, ...]


@dataclass
class Examination:
    model: str
    accepted: list[str]
    end_tokens: list[EndToken] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    probes: list[ProbeChat] = field(default_factory=list)
    # As in `DescribeResponse`.
    tool_syntax: str = ""
    tool_note: str = ""
    call_probes: list[CallProbe] = field(default_factory=list)
    # Why the examination stopped short. What it had found by then is kept.
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and all(finding.kind in self.accepted for finding in self.findings)


def examine(flags: argparse.Namespace) -> Examination:
    result = Examination(flags.adapter or flags.model or "", flags.accept or [])
    try:
        _fill_in(result, flags)
    except (CannotStart, connection.NoServer, Error) as error:
        result.error = str(error)
    return result


def _fill_in(result: Examination, flags: argparse.Namespace) -> None:
    checkpoint = vocabulary = marks = adapter = None
    if flags.model:
        chosen = private_settings(flags)
        files = find_files(chosen)
        result.notes += files.warnings
        checkpoint = read_checkpoint(files.model, chosen.trust_remote_code, chosen.chat_template, files.adapter)
        # Called for its refusal of a default that would stop the server.
        default_sampling(checkpoint, chosen.sampling_defaults)
        if checkpoint.adapter:
            adapter = examine_adapter(files, checkpoint, checkpoint.adapter)
            result.findings += adapter.findings
            result.notes += adapter.notes
        size = adapter.size if adapter else _vocabulary_size(checkpoint)
        vocabulary = Vocabulary.from_tokenizer(checkpoint.tokenizer, size)
        marks = turn_marks(checkpoint, vocabulary)
        result.end_tokens = [
            EndToken(token, vocabulary.pieces[token].decode(errors="replace"), sources)
            for token, sources in served_end_tokens(checkpoint, vocabulary, chosen).items()
        ]
        result.findings += static_findings(checkpoint, vocabulary)
        result.notes += static_notes(checkpoint, vocabulary)
        result.tool_syntax, result.tool_note = tool_support(checkpoint.template, chosen.tool_syntax)
        if flags.static:
            return
        if checkpoint.template is None or any(finding.kind == "template-fails" for finding in result.findings):
            result.notes.append("no probe chats were run: the model has no chat template that works")
            return
    else:
        result.notes.append("the checkpoint's files were not compared: that needs --model")
    with connection.connect(flags) as client:
        model = client.describe()
        result.model = model.model
        # The server's own list has the operator's changes too.
        result.end_tokens = [EndToken(entry.token_id, entry.text, tuple(entry.sources)) for entry in model.end_tokens]
        result.tool_syntax, result.tool_note = model.tool_syntax, model.tool_note
        if not model.has_chat_template:
            result.notes.append("no probe chats were run: the model has no chat template")
            return
        probed = Prober(client, model, vocabulary, marks, flags.system, checkpoint).examine(flags.probe_tokens)
        result.probes = probed.probes
        result.findings += [_with_causes(each, adapter) if adapter else each for each in probed.findings]
        result.notes += probed.notes
        if model.tool_syntax:
            result.call_probes = probe_call(client, model, flags.system, flags.probe_tokens)


def _with_causes(finding: Finding, adapter: AdapterReport) -> Finding:
    """Put the likely causes that an adapter's files show ahead of the general advice for `will-not-stop`."""
    causes = [f"see {each.kind}" for each in adapter.findings] or adapter.suspects
    if finding.kind != "will-not-stop" or not causes:
        return finding
    return replace(finding, fix="; or ".join([*causes, finding.fix]))


def _vocabulary_size(checkpoint: Checkpoint) -> int | None:
    for config in (checkpoint.config.get("text_config"), checkpoint.config):
        if isinstance(config, dict) and type(size := config.get("vocab_size")) is int and size > 0:
            return size
    return None
