"""How each known family of reasoning models lays out its output. A new family is one row of `FAMILIES`.

Most write `open`, the trace, `close` and the answer. Some write a run of messages, each with a header that says what
it holds. `open` and `close` are then the usual header of a trace, and all that comes between it and the answer:

    <|channel|>analysis<|message|> TRACE <|end|> <|start|>assistant <|channel|>final<|message|> ANSWER
    `----------- open ----------'        `-end-' `----- turn -----' `--- the answer's header -'
                                         `------------------------ close ---------------------'
"""

from __future__ import annotations

from typing import NamedTuple


class Header(NamedTuple):
    """The text that opens a message: `start`, and then, if there is an `end`, anything up to and including `end`."""

    start: str
    end: str = ""
    # Whether the answer follows it. Otherwise a trace does.
    answers: bool = False
    # Whether it opens commentary for the user. A document does not belong there, so under a format it opens a trace.
    remarks: bool = False


class Family(NamedTuple):
    """The markers, headers and footer that one family of reasoning models writes."""

    open: str
    close: str
    # What ends a trace, if that is only the first part of `close`.
    end: str = ""
    # What comes before each header but the first, and ends a chat's prompt.
    turn: str = ""
    # Headers other than `open`. If two match, the earlier one wins.
    headers: tuple[Header, ...] = ()
    # What closes the answer before the end token comes.
    footer: str = ""
    # Texts that must all appear in a rendered chat to identify the family, where a marker alone is not enough.
    signs: tuple[str, ...] = ()
    # Whether the headers and the footer are ordinary text in an output with no trace.
    only_after_trace: bool = False

    @property
    def first_headers(self) -> tuple[Header, ...]:
        """The headers, other than `open`, with which an output may begin."""
        return () if self.only_after_trace else self.headers


def _messages(open: str, end: str, turn: str, answer: Header, *others: Header, footer: str = "") -> Family:
    header = answer.start + answer.end
    return Family(open, end + turn + header, end, turn, (answer, *others), footer, signs=(turn, header))


FAMILIES = (
    # gpt-oss. A header may also name a recipient or a content type. Commentary with neither is meant for the user.
    _messages(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        Header("<|channel|>final", "<|message|>", answers=True),
        Header("<|channel|>commentary<|message|>", answers=True, remarks=True),
        Header("<|channel|>", "<|message|>"),
        Header(" to=", "<|message|>"),
        footer="<|end|>",
    ),
    # Solar-Open
    _messages("<|think|>", "<|end|>", "<|begin|>assistant", Header("<|content|>", answers=True), footer="<|end|>"),
    # Muse Glimmer
    _messages(
        " to=self<|message|>",
        "<|eom|>",
        "<|start|>assistant",
        Header(" to=user<|message|>", answers=True),
        Header("<|message|>", answers=True),
        Header(" to=", "<|message|>"),
        footer="<|eom|>",
    ),
    # Kimi K3
    _messages(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "",
        Header("<|open|>response<|sep|>", answers=True),
        footer="<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    # Cohere's North
    _messages(
        "<|START_THINKING|>", "<|END_THINKING|>", "", Header("<|START_TEXT|>", answers=True), footer="<|END_TEXT|>"
    )._replace(signs=("<|START_THINKING|>", "<|START_TEXT|>")),
    # Cohere's Command
    _messages(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        "",
        Header("<|START_RESPONSE|>", answers=True),
        footer="<|END_RESPONSE|>",
    )._replace(signs=("<|START_THINKING|>", "<|START_RESPONSE|>")),
    # Granite 3.3
    _messages("<think>", "</think>", "", Header("<response>", answers=True), footer="</response>")._replace(
        signs=("<think></think>", "<response></response>"), only_after_trace=True
    ),
    # Gemma 4, which may close the channel with no new line, or no name.
    Family(
        "<|channel>thought\n",
        "<channel|>",
        headers=(
            Header("<|channel>thought<channel|>", answers=True),
            Header("<|channel><channel|>", answers=True),
            Header("<|channel>", "\n"),
        ),
    ),
    # Apriel
    Family(
        "Here are my reasoning steps:\n",
        "[BEGIN FINAL RESPONSE]",
        headers=(Header("[BEGIN FINAL RESPONSE]", answers=True),),
        footer="[END FINAL RESPONSE]",
        signs=("[BEGIN FINAL RESPONSE]",),
    ),
    Family("<think>", "</think>"),
    Family("<thinking>", "</thinking>"),
    Family("<seed:think>", "</seed:think>"),
    Family("<|START_THINKING|>", "<|END_THINKING|>"),
    Family("[THINK]", "[/THINK]"),
    Family("◁think▷", "◁/think▷"),
    # MiniMax M3, Tencent's Hy3, Apertus
    Family("<mm:think>", "</mm:think>"),
    Family("<think:opensource>", "</think:opensource>"),
    Family("<|inner_prefix|>", "<|inner_suffix|>"),
)
# Each family's `Reasoning.open` and `Reasoning.close`. Requests and resume tokens identify a family only by this pair.
KNOWN_MARKERS = tuple((family.open, family.close) for family in FAMILIES)
_BY_MARKERS = dict(zip(KNOWN_MARKERS, FAMILIES, strict=True))


def family_of(open: str, close: str) -> Family:
    """The family that has these markers. An unknown pair gets a family with no headers or footer."""
    return _BY_MARKERS.get((open, close)) or Family(open, close)


def markers_shown(rendered: str) -> tuple[str, str] | None:
    """The markers of the first family found in `rendered`, a chat template's output for some sample chats."""
    for family in FAMILIES:
        markers = family.open, family.close
        if all(sign in rendered for sign in family.signs) and (family.signs or any(m in rendered for m in markers)):
            return markers
    return None
