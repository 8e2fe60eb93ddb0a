import heapq
import random
import re

import pytest

from service.telemetry.logs import timestamp
from tests.service.commands.reporting import PAGE, folder, report, row

# The fixtures, which pytest finds by name.
__all__ = ["folder", "report"]
MIDNIGHT = 1_767_225_600


def ended(arrived, cut, seconds):
    return row(cut, time=timestamp(MIDNIGHT + arrived + seconds), seconds=round(seconds, 4))


def batch(cuts, concurrency):
    """In the order of their ends, as `stopline batch` writes them. A truncated answer takes far longer."""
    draw, free, rows = random.Random(0), [0.0] * concurrency, []
    for cut in cuts:
        arrived, seconds = heapq.heappop(free), draw.uniform(20, 22) if cut else draw.uniform(1, 3)
        heapq.heappush(free, arrived + seconds)
        rows.append(ended(arrived, cut, seconds))
    return sorted(rows, key=lambda each: each["time"])


def rates():
    chart = PAGE.read_text().partition("<h2>Truncation over time")[2].partition("</svg>")[0]
    bars = re.findall(r"(\d+) of (\d+) truncated", chart.replace(",", ""))
    return [int(cut) / int(rows) for cut, rows in bars]


@pytest.mark.parametrize(("rows", "concurrency"), [(64, 64), (600, 16)])
def test_a_batch_with_fixed_settings_shows_no_step(report, rows, concurrency):
    report(batch([False, True] * (rows // 2), concurrency))
    assert rates() == pytest.approx([0.5] * max(1, len(rates())), abs=0.1)


def test_a_real_change_shows_as_a_step(report):
    report(batch([False] * 300 + [True] * 300, 16))
    assert (rates()[0], rates()[-1], sorted(rates())) == (0, 1, rates())


def test_a_rotated_log_shows_no_step_at_its_ends(report):
    traffic = [ended(second, second % 2 == 0, 20 if second % 2 == 0 else 1) for second in range(-60, 660)]
    report([each for each in traffic if timestamp(MIDNIGHT) <= each["time"] < timestamp(MIDNIGHT + 610)])
    assert rates() == pytest.approx([0.5] * 10, abs=0.1)


@pytest.mark.parametrize("seconds", [None, "3", -1, float("nan"), 1e300, 2e9])
def test_a_row_with_no_duration_is_placed_by_its_end_and_the_page_says_so(report, seconds):
    assert report([row(True, seconds=seconds), row(seconds=0)])[1]["damaged_lines"] == 0
    assert (rates(), "Rows with no duration (1)" in PAGE.read_text()) == ([0.5], True)
