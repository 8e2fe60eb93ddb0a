"""Rates and users' text, written the same way in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Sequence

from service.commands.report.shares import TruncatedShare

# Invisible, but Persian, Indic scripts and emoji are spelt with them.
_JOINERS = "\u200c\u200d"


def percent(rate: float) -> str:
    """Adds digits as needed, so that only a rate of exactly 0 or 1 reads as 0% or 100%."""
    digits = 1
    while 0 < rate < 1 and digits < 8 and (rate * 100 < 10 ** (1 - digits) or round(rate * 100, digits) == 100):
        digits += 1
    return f"{rate * 100:.{digits}f}".rstrip("0").rstrip(".") + "%"


def rate_in_words(share: TruncatedShare) -> str:
    low, high = share.interval()
    return (
        f"{share.truncated:,} of {share.rows:,} truncated: {percent(share.rate)} "
        f"(95% interval {percent(low)} to {percent(high)})"
    )


def visible(text: str) -> str:
    """One line that cannot drive a terminal or reorder its neighbours: control characters are written as escapes."""
    return "".join(each if each.isprintable() or each in _JOINERS else ascii(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
