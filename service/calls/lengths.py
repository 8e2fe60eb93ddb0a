"""Limits on an input's characters and on its chat template's work, which apply even if its tokens would fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from service.model.chat.allowance import TooCostly, allowing
from service.model.loaded import LoadedModel
from service.model.windows import WINDOW_BYTES, NoJoint, TooManyTokens, WindowedTokenizer

# The limits are for a context of up to so many tokens, and grow in proportion to a longer one.
USUAL_CONTEXT = 1 << 17
# Prose has four characters a token. Only runs of spaces or dashes come near this.
MAX_CHARACTERS = 32 * USUAL_CONTEXT
# For a chat: the rendered prompt's length, including `service.model.chat.marks`, and the CPU time for all its
# renderings. Some published templates take seconds over an agent's few hundred turns.
MAX_MARKED_CHARACTERS, MAX_TEMPLATE_SECONDS = 48 * USUAL_CONTEXT, 10.0
# JSON values in all of a chat's tool calls and kwargs. Each takes at least one token in the prompt.
MAX_CHAT_VALUES = 2 * USUAL_CONTEXT
# To tell whether a text surely exceeds the context, this many characters are tokenized for each token of context.
_CHARACTERS_SAMPLED = 8


def scale(loaded: LoadedModel) -> float:
    return max(1, loaded.model.context / USUAL_CONTEXT)


def check_characters(characters: int, loaded: LoadedModel) -> None:
    """Raises `TooCostly`."""
    if characters > (most := round(MAX_CHARACTERS * scale(loaded))):
        raise TooCostly(f" has {characters} characters but the limit is {most}: shorten it")


def template_allowance(loaded: LoadedModel) -> AbstractContextManager[None]:
    return allowing(MAX_TEMPLATE_SECONDS * scale(loaded), round(MAX_MARKED_CHARACTERS * scale(loaded)))


@contextmanager
def preferring_the_count(windows: WindowedTokenizer, texts: Iterable[str], most: int | None) -> Iterator[None]:
    """If the block raises `TooCostly` and the texts also exceed the context, raise `TooManyTokens` instead.

    Clients know how to act on that error: they shorten the chat.
    """
    try:
        yield
    except TooCostly as cost:
        # The traceback's frames hold the rendered prompts, which are large.
        cost.__traceback__ = None
        check_sample(windows, texts, most)
        raise


def check_sample(windows: WindowedTokenizer, texts: Iterable[str], most: int | None) -> None:
    """Raises `TooManyTokens` if just the beginning of these texts, which make one prompt, has over `most` tokens."""
    if most is None:
        return
    sample, left = [], max(_CHARACTERS_SAMPLED * most, 4 * WINDOW_BYTES)
    for text in texts:
        # A template may trim a text.
        if part := text[:left].strip():
            sample.append(part)
        if (left := left - len(text)) <= 0:
            break
    # Each line break may add a token, and may split one.
    found = -2 * len(sample)
    with suppress(NoJoint):
        for stretch in windows.stretches("\n".join(sample)):
            if (found := found + len(stretch.indices)) > most:
                raise TooManyTokens(found)
