"""Tokenizes a chat's prompt, so that special tokens come only from the template and never from a caller's text."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from service.model.chat.marks import Marks, any_of
from service.model.chat.options import ChatOptions
from service.model.chat.program import Turn
from service.model.chat.prompt import write_prompt
from service.model.chat.template import ChatTemplate, Turns
from service.model.chat.tool_chats import ToolChats
from service.model.chat.turn_tokens import find_tool_tokens, find_turn_tokens, is_ordinary
from service.model.windows import WindowedTokenizer, check_count
from stopping import Vocabulary
from stopping.errors import Field, Phrase


class WrittenChat(NamedTuple):
    text: str
    warnings: tuple[Phrase, ...]
    # The text, with an alias for each token that the template wrote.
    aliased: str
    # The tokens that a caller's text must not become, with their spellings.
    reserved: Mapping[int, str]


class ChatEncoder:
    """Tokenizes with a copy of the tokenizer that finds reserved tokens only under secret aliases.

    Reserved tokens are the special tokens, the end tokens, and those that delimit turns. Where the template wrote one,
    it is replaced by its alias, so the same spelling from a caller is plain text. The prompt is still tokenized as one
    text, so white space and merges are as in training.

    In a chat with tools or calls, the tokens that delimit those are reserved too. The copy still finds them by their
    spelling, which other chats need. So one that comes from a caller's text is split into ordinary tokens afterwards.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        end_tokens: Collection[int] = (),
        context: int = 0,
    ) -> None:
        self._template, self._vocabulary = template, vocabulary
        added = {t: entry for t, entry in tokenizer.get_added_tokens_decoder().items() if t < len(vocabulary)}
        by_spelling = {entry.content: token for token, entry in added.items()}
        turn_tokens = find_turn_tokens(template.habits, by_spelling)
        turn_tokens |= {token for token in end_tokens if token in added and not is_ordinary(added[token].content)}
        entries = {token: entry for token, entry in added.items() if token in vocabulary.special | turn_tokens}
        self._reserved = {token: entry.content for token, entry in entries.items()}
        self._marks = Marks(self._reserved.values(), template.markers or ())
        entries |= {token: added[token] for token in find_tool_tokens(template.for_tools, by_spelling)}
        self._reserved_with_tools = {token: entry.content for token, entry in entries.items()}
        self._tool_marks = Marks(self._reserved_with_tools.values(), template.markers or ())
        self._tool_chats = ToolChats(template.for_tools, self._tool_marks)

        self._tokenizer = _with_special(tokenizer, self._reserved)
        self._tokenizer.encode_special_tokens = True
        secret = secrets.randbits(96)
        self._alias_opening = f"\ue000{secret}."
        self._longest_alias = len(f"\ue000{secret}.{len(vocabulary)}\ue001".encode())
        self._alias = re.compile(f"\ue000{secret}\\.(\\d+)\ue001")
        self._aliases = {entry.content: f"\ue000{secret}.{token}\ue001" for token, entry in entries.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[e.content], lstrip=e.lstrip, rstrip=e.rstrip, normalized=e.normalized)
                for e in entries.values()
            ]
        )
        self.windows = WindowedTokenizer(self._tokenizer, context)
        self.special_spelling = any_of(vocabulary.special_by_spelling)
        self._real = {self._tokenizer.token_to_id(self._aliases[e.content]): token for token, e in entries.items()}
        self._unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")

    def encode(self, turns: Turns) -> list[int]:
        return self.tokenize(self.write(turns, ChatOptions()))

    def sealed_length(self, texts: Iterable[str], has_tools: bool) -> int:
        return sum(map((self._tool_marks if has_tools else self._marks).sealed_length, texts))

    def write(self, turns: Turns, options: ChatOptions) -> WrittenChat:
        """Render and check a chat. Raises `InvalidRequest`."""
        given = [Turn(*turn) for turn in turns]
        if options.tools or any(turn.calls for turn in given):
            marks, reserved = self._tool_marks, self._reserved_with_tools
            marked, warnings = self._tool_chats.write(given, options)
        else:
            marks, reserved = self._marks, self._reserved
            marked, warnings = write_prompt(
                self._template, marks, [t._replace(call_id="") for t in given], options, None
            )
            if answers := [index for index, turn in enumerate(given) if turn.call_id]:
                field = Field(f"chat.messages[{answers[0]}].tool_call_id")
                warnings += (Phrase(field, " is not shown to the model: the chat has no call"),)
        aliased = marks.remove(marks.spelling.sub(lambda found: self._aliases[found[0]], marked))
        return WrittenChat(marks.remove(marked), warnings, aliased, reserved)

    def tokenize(self, chat: WrittenChat, most: int | None = None) -> list[int]:
        """Raises as `WindowedTokenizer.encode` does."""
        tokens: list[int] = []
        reserved, spelled = chat.reserved, dict[int, tuple[int, ...]]()
        for token in self._split(chat, most):
            if token in reserved and token != self._unknown:
                # This also happens with a Unigram model, whose ordinary pieces include its added tokens.
                if token not in spelled:
                    spelled[token] = self._vocabulary.spell(reserved[token].encode(), reserved) or ()
                tokens += spelled[token]
            else:
                tokens.append(self._real.get(token, token))
        return tokens

    def _split(self, chat: WrittenChat, most: int | None) -> list[int]:
        aliased, ids = chat.aliased, list[int]()
        aliases = aliased.count(self._alias_opening)
        if self.windows.is_short(aliased):
            ids = self.windows.encode(aliased, add_special_tokens=False)
            if sum(token in self._real for token in ids) == aliases:
                return ids
        ids.clear()
        if len(found := set(self._find_aliases(aliased, most, ids))) == aliases:
            return ids
        ids.clear()
        # With a normalizer that prepends a space, some tokens are found only after a space. Where an alias was not
        # found, put the real spelling back: the original tokenizer reads that as text too.
        text = self._alias.sub(lambda at: at[0] if at.start() in found else chat.reserved[int(at[1])], aliased)
        return self.windows.encode(text, most, add_special_tokens=False)

    def _find_aliases(self, aliased: str, most: int | None, ids: list[int]) -> Iterator[int]:
        """The place of each alias that the tokenizer finds. All of the text's tokens are added to `ids`."""
        shared, missed, read = dict[int, int](), 0, 0
        for stretch in self.windows.stretches(aliased):
            window, new = stretch.window, stretch.ids
            ids += map(shared.setdefault, new, new)
            starts = [window.start_of(index) for index in stretch.indices if window.ids[index] in self._real]
            yield from (aliased.find("\ue000", start) for start in starts)
            missed += aliased.count(self._alias_opening, read, stretch.end + len(self._alias_opening) - 1) - len(starts)
            read = stretch.end
            # An alias that was not found adds tokens that the final prompt will not have, so do not count those.
            check_count(len(ids) - max(0, missed) * self._longest_alias, most, read / len(aliased))


def _with_special(tokenizer: Tokenizer, special: Container[int]) -> Tokenizer:
    """A copy in which those added tokens are special too. It shares the model, which can take 40 MB."""
    copy = Tokenizer(tokenizer.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, step, getattr(tokenizer, step))
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    for token, entry in added:
        entry.special |= token in special
    copy.add_tokens([entry for _, entry in added])
    return copy
