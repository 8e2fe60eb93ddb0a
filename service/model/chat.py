"""Chat messages to tokens. The template's special tokens are tokens; the same spelling in a message stays text."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from service.errors import CannotStart
from stopping import InvalidRequest, Vocabulary
from stopping.errors import invalid
from stopping.segments.markers import find_markers

Turns = Sequence[tuple[str, str]]

# A template is a program, and can fail as any other does.
_TEMPLATE_FAULTS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A checkpoint's Jinja template, in a sandbox, with the names that transformers gives it."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, {"tools": None, "documents": None, **named_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise CannotStart(f"the chat template is broken at line {error.lineno}: {error.message}") from None
        self.markers = find_markers(source)
        # OpenAI's newer name for a system message. Many templates silently leave out a role that they do not know.
        self._roles = {} if "developer" in source else {"developer": "system"}
        self.switches_thinking = "enable_thinking" in source

    def render(self, turns: Turns, prompting: bool, **options: bool) -> str:
        """Raises `InvalidRequest`."""
        try:
            return self._render(turns, prompting, **options)
        except _TEMPLATE_FAULTS as error:
            raise invalid("chat.messages", f": {_explain(error, 'them')}") from None

    def fault(self) -> str | None:
        """Why even the simplest chat cannot be rendered, if it cannot."""
        try:
            self._render([("user", "Hello")], prompting=True)
        except _TEMPLATE_FAULTS as error:
            return _explain(error, "one user message")
        return None

    def render_history(self, turns: Turns) -> str | None:
        try:
            return self.render(turns, prompting=False)
        except InvalidRequest:
            return None

    def _render(self, turns: Turns, prompting: bool, **options: bool) -> str:
        messages = [{"role": self._roles.get(role, role), "content": content} for role, content in turns]
        return self._template.render(messages=messages, add_generation_prompt=prompting, **options)


def _explain(error: Exception, messages: str) -> str:
    if isinstance(error, jinja2.TemplateError):
        return f"the model's chat template refuses {messages}: {error}"
    return f"the model's chat template cannot render {messages}"


class ChatEncoder:
    """Encodes with a copy of the tokenizer that knows no special token by its spelling, only by a secret alias.

    The whole prompt is still encoded in one piece, so white space and merges around special tokens are as in training.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._template, self._vocabulary = template, vocabulary
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True
        secret = str(secrets.randbits(96))
        entries = {t: e for t, e in tokenizer.get_added_tokens_decoder().items() if t in vocabulary.special}
        self._aliases = {entry.content: f"\ue000{secret}.{token}\ue001" for token, entry in entries.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[e.content], lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized)
                for e in entries.values()
            ]
        )
        self._real = {self._tokenizer.token_to_id(self._aliases[e.content]): token for token, e in entries.items()}
        # Goes inside a spelling while the template runs, so that it is not taken for one of the template's own.
        self._wedge = f"\ue002{secret}\ue003"
        # A spelling might also be finished by the next message's text.
        openings = {spelling[:length] for spelling in self._aliases for length in range(1, len(spelling))}
        self._ends_open = re.compile(f"(?:{'|'.join(map(re.escape, openings)) or '(?!)'})\\s*\\Z")
        self._longest = max(map(len, self._aliases), default=0)
        self._unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")

    def encode(self, turns: Turns, **options: bool) -> list[int]:
        rendered = self._template.render([(role, self._wedged(text)) for role, text in turns], True, **options)
        aliased = self._vocabulary.special_spelling.sub(lambda found: self._aliases[found[0]], rendered)
        tokens: list[int] = []
        [encoded] = self._tokenizer.encode_batch_fast([aliased.replace(self._wedge, "")], add_special_tokens=False)
        for token in encoded.ids:
            if token in self._vocabulary.special and token != self._unknown:
                # A Unigram model has its special tokens among its pieces, and finds them without being asked.
                tokens += self._vocabulary.spell(self._vocabulary.pieces[token]) or ()
            else:
                tokens.append(self._real.get(token, token))
        return tokens

    def _wedged(self, text: str) -> str:
        spelling, at = self._vocabulary.special_spelling, 0
        pieces = []
        # One character on each time, since spellings may overlap.
        while found := spelling.search(text, at):
            pieces.append(text[at : found.start() + 1])
            at = found.start() + 1
        text = self._wedge.join([*pieces, text[at:]])
        body = text.rstrip()
        if self._ends_open.search(body[-self._longest :]):
            return body + self._wedge + text[len(body) :]
        return text
