"""Which groups of rows have a truncation rate that really differs from the rest.

Each group is compared with all other rows by Fisher's exact test. Bonferroni's correction shares `ALPHA` equally among
the columns, and a column's part among its groups, so a file of pure chance gives a finding at most once in 100 reports.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace

from service.commands.report.columns import folded
from service.commands.report.groups import FEWEST_ROWS, Column, Group, GroupTally, total

ALPHA = 0.01
# With enough rows any difference is significant, so a finding must also be this large, in points or as a ratio.
_LEAST_DIFFERENCE, _LEAST_RATIO = 0.05, 1.5
# Once the worst groups are set aside, a rate below this is not worth a look, whatever the rest's may be.
_LEAST_LATER_RATE = 0.01
_MOST_FINDINGS, _MOST_ROUNDS = 3, 4
# A numeric column with more values than this is shown in ranges.
_MOST_NUMBERS, _RANGES = 20, 6
_MEASURES = ("tokens", "token_limit", "seconds", "score")
# A column that has only these values is a copy of how answers ended, whatever its name.
_FINISH_REASONS = {"eos", "max_tokens", "stop_string", "context", "stop", "length", "end_turn", "tool_calls"}
_LESS_TELLING = {"id": 1, "max_tokens": 1, "tools": 1, "extra": 1, "row_settings": 2, "settings": 2, "file": 3}

# The key None is the group of rows that have no value.
Groups = dict[str | None, Group]


@dataclass
class GroupTable:
    """One column's groups, and those among them that stand out."""

    column: str
    groups: Groups
    all: Group
    # Whether the keys are ranges of numbers, in order.
    ranges: bool
    # False if rare values were forgotten. A group may then lack some of its rows.
    exact: bool
    # Whether this is a table that --by asked for, which lists more groups.
    requested: bool = False
    # Their rates are all higher than the rest's, or else all lower.
    standouts: list[str | None] = field(default_factory=list)
    higher: bool = True
    # The standouts that differ most, which a headline names.
    leaders: list[str | None] = field(default_factory=list)
    # The tables of other columns whose leaders are the very same rows.
    same_rows: list[GroupTable] = field(default_factory=list)

    def sides(self) -> tuple[Group, Group]:
        """The leaders together, and all other rows."""
        inside = total(self.groups[value] for value in self.leaders)
        return inside, self.all - inside


@dataclass(frozen=True)
class Comparison:
    # The columns whose groups differ most, the strongest first.
    findings: list[GroupTable]
    # The columns of --by.
    requested: list[GroupTable]
    # The names of the columns that were searched for findings.
    searched: list[str]

    def tables(self) -> list[GroupTable]:
        """What to show: the findings, then the requested tables. A column that is both is shown once, in full."""
        return list({table.column: table for table in (*self.findings, *self.requested)}.values())


def compare(tally: GroupTally) -> Comparison:
    """Raises `UnknownColumn`."""
    requested = [replace(_table(column, tally.all), requested=True) for column in tally.requested()]
    candidates = [(column, _table(column, tally.all)) for column in tally.columns.values() if column.compared]
    searched = [table for column, table in candidates if _holds_labels(column, table)]
    if not 0 < tally.all.truncated < tally.all.rows:
        searched = []
    # Columns that split the rows in the same way, as a task and the budget that goes with it do, are one test.
    splits = {frozenset(group.mark for group in table.groups.values()) for table in searched}
    # A table that was asked for is marked by the same standard as the search, so that the two never disagree.
    for table in (*searched, *requested):
        _find_standouts(table, ALPHA / max(1, len(splits)))

    findings = _without_repeats(sorted((table for table in searched if table.standouts), key=_fit, reverse=True))
    for table in requested:
        table.same_rows = next((found.same_rows for found in findings if found.column == table.column), [])
    return Comparison(findings[:_MOST_FINDINGS], requested, [table.column for table in searched])


def _without_repeats(ranked: list[GroupTable]) -> list[GroupTable]:
    """Of columns whose leaders are the same rows, keeps one, and any other that has further standouts to show.

    The one kept says who is cut, as a caller or a task does, rather than with what settings or in which file.
    """
    alike: dict[int, list[GroupTable]] = {}
    for table in ranked:
        alike.setdefault(table.sides()[0].mark, []).append(table)
    kept = []
    for tables in alike.values():
        first, *others = sorted(tables, key=lambda table: _LESS_TELLING.get(table.column.partition(".")[0], 0))
        first.same_rows = others
        kept += [first, *(table for table in others if len(table.standouts) > len(table.leaders))]
    return kept


def log_tail(group: Group, whole: Group) -> float:
    """The log of the chance that as many rows drawn from `whole` hold at least as many truncated ones as `group`.

    This is the hypergeometric tail of Fisher's test. scipy has it too, but importing scipy would triple the command's
    memory. The group's rate must be above the whole's, so that the terms shrink.
    """
    cut, complete, drawn = whole.truncated, whole.rows - whole.truncated, group.rows
    first = _log_choose(cut, group.truncated) + _log_choose(complete, drawn - group.truncated)
    term = terms = 1.0
    for count in range(group.truncated, min(cut, drawn)):
        term *= (cut - count) * (drawn - count) / ((count + 1) * (complete - drawn + count + 1))
        terms += term
        if term < terms * 1e-12:
            break
    return first - _log_choose(whole.rows, drawn) + math.log(terms)


def _log_choose(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)


def _table(column: Column, everything: Group) -> GroupTable:
    ranges = _ranges(column)
    groups: Groups = dict((ranges or _merge_spellings(column)).items())
    missing = everything - total(groups.values()) - (Group() if ranges else column.forgotten)
    if missing.rows:
        groups[None] = missing
    return GroupTable(column.name, groups, everything, bool(ranges), exact=bool(ranges) or not column.forgotten.rows)


def _merge_spellings(column: Column) -> dict[str, Group]:
    """Each value under its commonest spelling, and without blanks."""
    spellings: dict[str, str] = {}
    groups: dict[str, Group] = {}
    for value, group in sorted(column.values.items(), key=lambda item: -item[1].rows):
        if key := folded(column.name, value):
            name = spellings.setdefault(key, value)
            groups[name] = groups.get(name, Group()) + group
    return groups


def _ranges(column: Column) -> dict[str, Group]:
    """Ranges with about as many rows in each. Empty unless the column is a quantity: numbers can also be names."""
    if not column.numbers or len(column.values) <= _MOST_NUMBERS:
        return {}
    rows = total(column.numbers.values()).rows
    recurring = sum(group.rows for group in column.values.values() if group.rows >= FEWEST_ROWS)
    if 2 * recurring > rows and not column.name.endswith(_MEASURES):
        return {}
    starts: dict[float, Group] = {}
    for number, group in sorted(column.numbers.items()):
        if not starts or starts[max(starts)].rows * _RANGES >= rows:
            starts[number] = Group()
        starts[max(starts)] += group
    names = [f"{start:,.15g}" for start in starts]
    labels = [f"{low} to under {high}" for low, high in itertools.pairwise(names)] + [f"{names[-1]} or more"]
    return dict(zip(labels, starts.values(), strict=True))


def _holds_labels(column: Column, table: GroupTable) -> bool:
    """Whether the values sort the rows into groups, unlike ids, free text and constants."""
    if 2 * column.long_values > column.forgotten.rows + total(column.values.values()).rows:
        return False
    if len(column.values) > 1 and all(value.lower() in _FINISH_REASONS for value in column.values):
        return False
    return any(value is not None for value in _testable(table.groups, table.all))


def _testable(groups: Groups, whole: Group) -> Groups:
    return {value: group for value, group in groups.items() if FEWEST_ROWS <= group.rows <= whole.rows - FEWEST_ROWS}


def _find_standouts(table: GroupTable, alpha: float) -> None:
    groups, rest = _testable(table.groups, table.all), table.all
    # Each group is tested for a higher rate and for a lower. Of two groups, one's higher is the other's lower.
    tests = 2 if len(table.groups) == 2 and table.exact else 2 * max(1, len(groups))
    limit = math.log(alpha / tests)
    # A large bad group raises the rate that the others are compared with, so look again once it is set aside.
    for _ in range(_MOST_ROUNDS):
        found = [value for value, group in _testable(groups, rest).items() if _is_higher(group, rest, limit)]
        found = [value for value in found if not table.standouts or groups[value].rate >= _LEAST_LATER_RATE]
        if not found:
            break
        table.standouts += found
        rest -= total(groups.pop(value) for value in found)
    if not table.standouts:
        # One good group among many bad ones: none of the bad differs much from the rest.
        table.standouts = [value for value, group in groups.items() if _is_higher(rest - group, rest, limit)]
        table.higher = False
    table.leaders = _leaders(table)


def _leaders(table: GroupTable) -> list[str | None]:
    """The most extreme standouts, as many as split the rows best. A group at 3% must not dilute one at 90%."""
    values = sorted(table.standouts, key=lambda value: table.groups[value].rate, reverse=table.higher)
    insides = itertools.accumulate(table.groups[value] for value in values)
    fits = [_log_likelihood(inside) + _log_likelihood(table.all - inside) for inside in insides]
    return values[: fits.index(max(fits)) + 1] if fits else []


def _is_higher(group: Group, whole: Group, limit: float) -> bool:
    """Whether the group's rate is above that of the whole's other rows, by enough to matter and by more than chance."""
    high, low = group.rate, (whole - group).rate
    matters = high > low and (high - low >= _LEAST_DIFFERENCE or high >= _LEAST_RATIO * low)
    return matters and log_tail(group, whole) <= limit


def _fit(table: GroupTable) -> float:
    """The log-likelihood of the split into leaders and the rest, less the cost of picking the leaders from the groups.

    That cost puts `task` before a `subtask` that tells the same story in twenty parts.
    """
    return sum(map(_log_likelihood, table.sides())) - _log_choose(len(table.groups), len(table.leaders))


def _log_likelihood(group: Group) -> float:
    return sum(
        count * math.log(count / group.rows) for count in (group.truncated, group.rows - group.truncated) if count
    )
