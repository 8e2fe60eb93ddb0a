"""The groups of a column as a headline, as a table, and as JSON. Names and values are users' text, and are escaped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from service.commands.report.contrasts import Comparison, GroupTable
from service.commands.report.groups import Group, total
from service.commands.report.wording import counted, listed, percent, visible

_LINES_OF_A_FINDING, _LINES_ON_REQUEST, _MOST_NOTES = 8, 30, 3
_LONGEST_LABEL, _LONGEST_IN_HEADLINE, _VALUES_IN_HEADLINE = 60, 40, 3


@dataclass(frozen=True)
class TableLine:
    label: str
    share: Group
    stands_out: bool


class Phrase(NamedTuple):
    """A part of a sentence. A `kind` marks the user's text, which the page isolates from its neighbours and colours."""

    text: str
    kind: Literal["", "column", "truncated", "complete"] = ""


def headline(table: GroupTable) -> list[Phrase]:
    inside, outside = table.sides()
    leaders = set(table.leaders)
    others = [value for value in table.groups if value not in leaders]
    phrases = [Phrase(f"{percent(inside.rate)} of answers were truncated "), *_where(table)]
    phrases.append(Phrase(f", against {percent(outside.rate)} "))
    if len(others) == 1 and table.exact:
        return [*phrases, Phrase("where it is "), *_one_of(table, others, not table.higher)]
    return [*phrases, Phrase("elsewhere")]


def plain(phrases: Sequence[Phrase]) -> str:
    return "".join(phrase.text for phrase in phrases)


def no_finding(comparison: Comparison) -> str:
    """Says what was searched, if the search found nothing."""
    if comparison.findings or not comparison.searched:
        return ""
    names = listed([column_name(name) for name in comparison.searched], 5)
    return f"No group stands out from the rest. Columns compared: {names}."


def lines(table: GroupTable) -> list[TableLine]:
    """The groups that fit in a table, and one line for all the others."""
    most, values = _LINES_ON_REQUEST if table.requested else _LINES_OF_A_FINDING, _in_order(table)
    if len(values) > most:
        values = values[: most - 1 if table.requested else min(most - 1, len(table.standouts))]
    shown = [TableLine(_label(value), table.groups[value], value in table.standouts) for value in values]
    rest = table.all - total(line.share for line in shown)
    label = f"({counted(len(table.groups) - len(values), 'other value')})" if table.exact else "(other values)"
    return [*shown, TableLine(label, rest, False)] if rest.rows else shown


def scale(shown: Sequence[TableLine]) -> float:
    """The rate of a full bar. It is below 100% where every bar would otherwise be too short to compare."""
    highest = max(line.share.interval()[1] for line in shown)
    return next(rate for rate in (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0) if highest <= rate)


def notes(table: GroupTable) -> list[list[Phrase]]:
    said = [
        [Phrase("The same rows stand out "), *_where(other), Phrase(".")] for other in table.same_rows[:_MOST_NOTES]
    ]
    if not table.exact:
        said.append(
            [Phrase("Not every value could be counted, so some of a group's rows may be under (other values).")]
        )
    return said


def column_name(name: str, longest: int = _LONGEST_LABEL) -> str:
    return _clipped(name, longest) if name.strip() else "(unnamed column)"


def as_text(table: GroupTable) -> str:
    """The value comes last on its line, so that wide or right-to-left letters cannot disturb the figures."""
    cells = [("rate", "truncated", "95% interval", "")]
    for line in lines(table):
        share, interval = line.share, " to ".join(map(percent, line.share.interval()))
        label = f"{'*' if line.stands_out else ' '} {line.label}"
        cells.append((percent(share.rate), f"{share.truncated:,} of {share.rows:,}", interval, label))
    widths = [max(len(row[index]) for row in cells) for index in range(3)]
    body = ["  ".join([*map(str.rjust, row, widths), row[3]]).rstrip() for row in cells]
    legend = " (* differs from the rest by more than chance)" if table.standouts else ""
    return "\n  ".join([f"Truncation by {column_name(table.column)}{legend}", *body, *map(plain, notes(table))])


def as_json(table: GroupTable) -> dict[str, Any]:
    standouts, direction = set(table.standouts), "higher" if table.higher else "lower"
    values = _in_order(table)
    # A finding among many groups lists only its standouts.
    if not table.requested and len(values) > _LINES_OF_A_FINDING:
        values = values[: len(standouts)]
    groups = {value: table.groups[value] for value in values}
    other = table.all - total(groups.values())
    return {
        "column": table.column,
        "values": [
            {
                "value": value,
                "rows": group.rows,
                "truncated": group.truncated,
                "truncation_rate": group.rate,
                "truncation_interval": group.interval(),
                "stands_out": direction if value in standouts else None,
            }
            for value, group in groups.items()
        ],
        "other": {"rows": other.rows, "truncated": other.truncated},
        "exact": table.exact,
        "same_rows": [{"column": each.column, "values": each.leaders} for each in table.same_rows],
    }


def _in_order(table: GroupTable) -> list[str | None]:
    """Standouts first. Then by the least that the rate could be, so that 1 of 1 does not come before 90 of 100."""
    if table.ranges:
        return list(table.groups)
    standouts = set(table.standouts)

    def place(value: str | None) -> tuple[bool, float, int, str]:
        group = table.groups[value]
        return value not in standouts, -group.interval()[0], -group.rows, value or ""

    return sorted(table.groups, key=place)


def _where(table: GroupTable) -> list[Phrase]:
    name = Phrase(column_name(table.column, _LONGEST_IN_HEADLINE), "column")
    return [Phrase("where "), name, Phrase(" is "), *_one_of(table, table.leaders, table.higher)]


def _one_of(table: GroupTable, values: Sequence[str | None], higher: bool) -> list[Phrase]:
    if len(values) > _VALUES_IN_HEADLINE:
        return [Phrase(f"in one of {len(values):,} ranges" if table.ranges else f"one of {len(values):,} values")]
    phrases = []
    for value in sorted(values, key=_in_order(table).index):
        quote = Phrase("" if table.ranges or (value or "").isdecimal() else '"')
        text = Phrase(_clipped(value or "", _LONGEST_IN_HEADLINE), "truncated" if higher else "complete")
        phrases += [Phrase(" or "), *([Phrase("missing")] if value is None else [quote, text, quote])]
    return phrases[1:]


def _label(value: str | None) -> str:
    if value is None:
        return "(missing)"
    # Quotes show spaces at the ends, and tell a value in brackets from the table's own labels.
    text = _clipped(value, _LONGEST_LABEL)
    return f'"{text}"' if value != value.strip() or value.startswith("(") else text


def _clipped(text: str, longest: int) -> str:
    """Keeps both ends, since paths and ids often differ only in their last characters."""
    text = visible(text)
    return text if len(text) <= longest else f"{text[: longest - 17]}…{text[-16:]}"
