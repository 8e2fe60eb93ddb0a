"""The page's charts, as shapes in SVG units. The template draws them, so no markup is built here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from service.commands.report.shares import TruncatedShare, regroup
from service.commands.report.tally import Tally
from service.commands.report.timeline import Timeline
from service.commands.report.wording import percent, rate_in_words

# Narrow enough that a phone shows the labels at nearly their own size.
WIDTH, HEIGHT = 400, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 384, 10, 166
# The width of one character of a label.
_CHARACTER = 6.6
_MOST_GROUPS, _MOST_BARS = 8, 30


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    top: float
    height: float
    truncated: bool
    title: str
    # From the top to the bottom of a 95% interval.
    whisker: tuple[float, float] | None = None


@dataclass
class Chart:
    # The value at the top of the y axis.
    most: float
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    line: list[tuple[float, float]] = field(default_factory=list)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / self.most, 1)


def lengths(tally: Tally) -> Chart:
    longest = max(tally.lengths)
    step = int(max(1, _round_up((longest + 1) / _MOST_BARS)))
    groups, end = regroup(tally.lengths, lambda length: length // step * step), (longest // step + 1) * step
    chart = _axes(max(4, *(share.rows for share in groups.values())), _compact)
    chart.x_ticks, width = _token_ticks(end), (RIGHT - LEFT) * step / end
    for start, share in groups.items():
        complete = share.rows - share.truncated
        title = f"{_span(start, start + step - 1)} tokens: {complete:,} complete, {share.truncated:,} truncated"
        for low, high, cut in ((0, complete, False), (complete, share.rows, True)):
            if high > low:
                # One row among a million must still show.
                height = max(1.0, chart.y(low) - chart.y(high))
                chart.bars.append(Bar(_x(start / end), width - 1, chart.y(low) - height, height, cut, title))
    return chart


def survival(tally: Tally) -> Chart:
    chart, end = _axes(1, percent), max(1, *tally.lengths)
    chart.x_ticks, chart.line = _token_ticks(end), [(LEFT, chart.y(1))]
    for length, share in tally.survival():
        x, (last_x, last_y) = round(_x(length / end)), chart.line[-1]
        if x == last_x and len(chart.line) > 1:
            chart.line[-1] = x, chart.y(share)
        else:
            chart.line += [(x, last_y), (x, chart.y(share))]
    return chart


def by_budget(tally: Tally) -> Chart:
    if len(tally.budgets) > _MOST_GROUPS:
        return by_tokens(tally.budgets)
    return _rates([(f"{budget:,}", share) for budget, share in sorted(tally.budgets.items())])


def by_tokens(shares: dict[int, TruncatedShare]) -> Chart:
    """Rates by a count of tokens: in even steps, or in doublings where the counts differ by orders of magnitude."""
    least, most = min(shares), max(shares)
    if most > 32 * max(least, 4):
        groups = regroup(shares, int.bit_length)
        powers = range(least.bit_length(), most.bit_length() + 1)
        return _rates([(f"{2**power // 2:,}+", groups[power]) for power in powers])
    step = int(max(1, _round_up((most - least + 1) / (_MOST_GROUPS - 1))))
    groups = regroup(shares, lambda count: count // step * step)
    return _rates([(_span(start, start + step - 1), groups[start]) for start in range(min(groups), most + 1, step)])


def over_time(timeline: Timeline) -> Chart | None:
    if not timeline.shares:
        return None
    # A rate over a handful of rows is noise.
    rows = sum(share.rows for share in timeline.shares.values())
    shares = timeline.periods(min(_MOST_BARS, max(12, rows // 20)))
    first, last, period = min(shares), max(shares), timeline.period
    hours = "%H:%M" if last - first < 86400 else "%d %b %H:%M"
    style = "%H:%M:%S" if period < 60 else hours if period < 86400 else "%Y-%m-%d"
    starts = range(first, last + 1, period)
    return _rates([(f"{datetime.fromtimestamp(at, UTC):{style}}", shares.get(at, TruncatedShare())) for at in starts])


def _rates(groups: Sequence[tuple[str, TruncatedShare]]) -> Chart:
    # The wide interval of a few stray rows would flatten every other bar, so it may run off the top.
    few = sum(share.rows for _, share in groups) / 100
    chart = _axes(max(share.interval()[1] if share.rows > few else share.rate for _, share in groups), percent)
    slot = (RIGHT - LEFT) / len(groups)
    width, every = min(slot * 0.8, 56), math.ceil((max(len(name) for name, _ in groups) + 1) * _CHARACTER / slot)
    for index, (name, share) in enumerate(groups):
        middle = LEFT + slot * (index + 0.5)
        if index % every == 0 and middle + len(name) * _CHARACTER / 2 <= WIDTH:
            chart.x_ticks.append((middle, name))
        if share.rows:
            top, (low, high) = min(chart.y(share.rate), BOTTOM - 1), share.interval()
            title, whisker = f"{name}: {rate_in_words(share)}", (max(TOP, chart.y(high)), chart.y(low))
            chart.bars.append(Bar(middle - width / 2, width, top, BOTTOM - top, share.truncated > 0, title, whisker))
    return chart


def _axes(most: float, label: Callable[[float], str]) -> Chart:
    step = _round_up(most / 5)
    steps = math.ceil(most / step - 1e-9)
    chart = Chart(step * steps)
    chart.y_ticks = [(chart.y(step * index), label(step * index)) for index in range(steps + 1)]
    return chart


def _token_ticks(end: int) -> list[tuple[float, str]]:
    return [(_x(count / end), _compact(count)) for count in range(0, end + 1, int(max(1, _round_up(end / 7))))]


def _x(fraction: float) -> float:
    return LEFT + (RIGHT - LEFT) * fraction


def _round_up(value: float) -> float:
    """Up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value * (1 - 1e-9))


def _compact(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else f"{count:,.0f}"


def _span(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,}–{last:,}"
