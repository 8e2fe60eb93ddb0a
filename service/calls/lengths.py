"""How much text an input may have, and how much work it may be, whether or not its tokens would fit the context."""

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
# Of a chat's prompt with its marks, and of the CPU time for all its drafts. Some published templates take
# seconds over an agent's few hundred turns.
MAX_MARKED_CHARACTERS, MAX_TEMPLATE_SECONDS = 48 * USUAL_CONTEXT, 10.0
# In all the JSON of a chat's calls and variables. Each is at least a token where it is shown.
MAX_CHAT_VALUES = 2 * USUAL_CONTEXT
# So many characters for each token of the context are read, to see whether a text is surely past it.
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
    """What is too costly is mostly past the context too, and that is the error on which callers act."""
    try:
        yield
    except TooCostly as cost:
        # Its frames hold the drafts.
        cost.__traceback__ = None
        check_sample(windows, texts, most)
        raise


def check_sample(windows: WindowedTokenizer, texts: Iterable[str], most: int | None) -> None:
    """Raises `TooManyTokens` if the first of these texts, which are all in one prompt, are past `most` tokens."""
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
