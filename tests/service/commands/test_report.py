import json
import os
import random
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest
from scipy import stats

from service.commands import main
from service.commands.report import rows as reading
from service.commands.report.scores import ScoreTally
from service.commands.report.shares import TruncatedShare
from service.commands.report.tally import Tally
from service.commands.report.wording import percent
from service.telemetry import records
from tests.service.commands.reporting import IN, MARKUP, PAGE, folder, report, row, write

# The fixtures, which pytest finds by name.
__all__ = ["folder", "report"]

STORED = Path(__file__).with_name("results_v1.jsonl")


def rows_of_markup():
    fields = dict.fromkeys(("text", "reasoning_text", "prompt", "id", "model"), MARKUP)
    return [row(**fields), row(True, **fields, pieces=[MARKUP, "x" * 500], eos_probabilities=[0, 1])]


def calling(*names, cut=None):
    calls = [{"id": "a", "name": name, "arguments": "{}", "text_offset": 0} for name in names]
    cut_call = None if cut is None else {"name": cut, "text": "<tool_call>"}
    return row(cut is not None, text="", tool_calls=calls, cut_call=cut_call)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_of_version_1_keep_opening(encoding, capsys):
    IN.write_text(STORED.read_text(), encoding, newline="\r\n")
    assert main(["report", str(IN), "--match", "contains"]) == 0
    assert capsys.readouterr().out.startswith("2 of 4 truncated: 50%")
    assert PAGE.read_text().count('class="trace"') == 4


def test_the_report_knows_the_log_that_the_server_writes():
    assert reading.REQUEST_LOG_VERSION == records.REQUEST_LOG_VERSION


def test_a_score_is_given_with_and_without_truncated_rows_and_with_its_bounds(report):
    rows = [row(score=1), row(extra={"Score": "０,５"}), row(score=False), row(True, score=0), row(True, score="25%")]
    _, summary, said = report([*rows, row(), row(score="1,000")])
    means = {"mean": 0.35, "mean_complete": 0.5, "mean_truncated": 0.125}
    assert summary["score"] == {"rows": 5, **means, "bounds": [0.3, 0.7]}
    assert "in.jsonl:7: score '1,000'" in said


def test_bounds_need_the_range_of_the_scores(report):
    rows = [row(score=80), row(True, score=10)]
    _, summary, said = report(rows)
    assert (summary["score"]["bounds"], "--score-range" in said) == (None, True)
    assert report(rows, "--score-range", "0:100")[1]["score"]["bounds"] == [40, 90]


@pytest.mark.parametrize(
    ("text", "expected", "exact", "contains"),
    [(" paris\n", "Paris", 1, 1), ("It is 4.", 4, 0, 1), ("42 or 4.5", "4", 0, 0), ("b", ["a", "B"], 1, 1)],
)
def test_answers_can_be_scored_against_what_was_expected(report, text, expected, exact, contains):
    rows = [row(text=text, extra={"expected": expected})]
    assert [report(rows, "--match", how)[1]["score"]["mean"] for how in ("exact", "contains")] == [exact, contains]


@pytest.mark.parametrize(
    ("truncated", "damaged", "limit", "status"),
    [(7, 0, "7%", 0), (8, 0, "7%", 3), (7, 0, "0.07", 0), (0, 0, "0", 0), (7, 1, "7%", 1), (5, 1, "7%", 0)],
)
def test_the_gate_passes_only_what_is_surely_within_it(report, truncated, damaged, limit, status):
    rows = [row(index < truncated) for index in range(100)] + ['{"version": 1, "rea'] * damaged
    assert report(rows, "--max-truncation", limit)[0] == status
    assert PAGE.exists()


@pytest.mark.parametrize("limit", ["1", "5", "101%", "-1%", "nan"])
def test_a_doubtful_gate_is_refused(report, limit):
    with pytest.raises(SystemExit, match="2"):
        report([row()], f"--max-truncation={limit}")


def test_damaged_lines_are_named_and_left_out(report):
    damage = ["{", "[]", row(tokens=-1), row(tokens=float("nan")), row(truncated="no"), row(reason="<b>")]
    status, summary, said = report([row(), *damage, row(time="soon", tokens=3.0, version=1.0)])
    assert (status, summary["rows"], summary["damaged_lines"]) == (0, 2, 6)
    assert "in.jsonl:2: " in said
    assert "in.jsonl:2: " in PAGE.read_text()


@pytest.mark.parametrize(
    ("rows", "words", "cause"),
    [
        ([], ["--max-truncation", "1%"], "no results"),
        ([{"prompt": "Hi"}], [], "`stopline batch` or a server's --request-log"),
        ([row(), row(version=2)], [], "in.jsonl:2: a request log of version 2"),
        ([{"format": "stopline-results", "version": 2}], [], "results of version 2"),
        ([row()], ["--score", "grade"], "no row has a field named grade"),
        ([row()], ["--html", "in.jsonl"], "not an HTML page"),
        ([row()], ["--html", "no/such.html"], "cannot write"),
    ],
)
def test_what_cannot_be_reported_is_an_error(report, rows, words, cause):
    status, summary, said = report(rows, *words)
    assert (status, summary, PAGE.exists()) == (1, None, False)
    assert cause in said


def test_the_curve_and_the_interval_are_scipys():
    draw, tally = random.Random(0), Tally(ScoreTally("score", None, 0, 1), 0)
    pairs = [(int(draw.lognormvariate(3.5, 0.8)), draw.choice([20, 50, 90])) for _ in range(500)]
    seen, cut = [min(pair) for pair in pairs], [needed > budget for needed, budget in pairs]
    write(map(row, cut, seen))
    for line in reading.read_rows(IN):
        tally.add(line)
    lengths, shares = zip(*tally.survival(), strict=True)
    assert shares == pytest.approx(stats.ecdf(stats.CensoredData.right_censored(seen, cut)).sf.evaluate(lengths))
    for count in (0, 3, 40):
        assert TruncatedShare(40, count).interval() == pytest.approx(
            stats.binomtest(count, 40).proportion_ci(method="wilson")
        )


def test_a_rate_is_never_rounded_to_none_or_all():
    assert [percent(rate) for rate in (0, 1e-6, 0.1, 0.99999, 1)] == ["0%", "0.0001%", "10%", "99.999%", "100%"]


def test_each_chart_groups_the_rows_by_its_own_measure(report):
    later = {"prompt_tokens": 900, "max_tokens": 10, "time": "2026-01-12T00:00:00Z"}
    report([row(), row(), row(True, **later), row(**later), row(**later)])
    for group in ("512+", "10", "2026-01-12"):
        assert f"<title>{group}: 1 of 3 truncated" in PAGE.read_text()


@pytest.mark.parametrize("tokens", [0, 1, 2**32 - 1])
def test_extreme_rows_are_drawn(report, tokens):
    extreme = row(True, tokens, prompt_tokens=tokens, max_tokens=tokens, text="\ud800", time="8999-01-01")
    assert report([extreme])[0] == report([extreme, row()])[0] == 0


def test_model_output_stays_text(report):
    report(rows_of_markup())
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed(PAGE.read_text())
    assert not tags & {"script", "img", "link", "a"}
    assert "".join(text).count(MARKUP) == 6


def test_calls_are_counted_by_tool_and_the_one_cut_most_is_named(report):
    rows = [calling("ls", "ls"), calling("ls", cut="write"), calling(cut="write"), calling("write"), calling(cut="")]
    counts = {"write": (1, 2), "(cut before its name)": (0, 1), "ls": (3, 0)}
    tools = {name: {"delivered": delivered, "cut": cut} for name, (delivered, cut) in counts.items()}
    assert report(rows)[1]["tool_calls"] == {"delivered": 4, "cut": 3, "cut_after_a_call": 1, "tools": tools}
    assert "Most often cut: <code>write</code>, in 2 of its 3 calls." in PAGE.read_text()
    assert "1 of those had delivered an earlier call" in PAGE.read_text()


def test_there_is_no_word_of_tools_without_calls_and_no_finding_without_a_cut(report):
    assert report([row(), calling(), row(tools=2, tool_calls=0, call_cut=False)])[1]["tool_calls"] is None
    assert "Tool calls" not in PAGE.read_text()
    summary = report([calling("ls") | {"reason": "TOOL_CALL"}])[1]
    assert (summary["truncated"], summary["parts"]["complete"], "<li>" in PAGE.read_text()) == (0, 1, False)


def test_a_long_list_of_tools_shows_those_that_were_cut_and_sums_the_rest(capsys):
    write([calling(*(f"tool{number}" for number in range(5000))), calling(cut="tool7")])
    main(["report", str(IN), "--no-html"])
    table = [line.split() for line in capsys.readouterr().out.splitlines() if " delivered, " in line]
    assert (len(table), table[1]) == (14, ["tool7", "1", "delivered,", "1", "cut"])
    assert table[-1] == ["(other", "tools)", "4,988", "delivered,", "0", "cut"]


def test_calls_that_are_damaged_are_damaged_lines(report):
    damage = [row(tool_calls="ls"), row(tool_calls=[{}]), row(tool_calls=[], cut_call=7), row(tool_calls=1, call_cut=1)]
    assert report([row(), *damage])[1]["damaged_lines"] == 4


def test_a_tools_name_and_arguments_stay_text(capsys):
    name, call = f"\x1b[2J`{MARKUP}", {"arguments": MARKUP, "text": MARKUP}
    write([row(True, text="", tool_calls=[call | {"name": name}], cut_call=call | {"name": name})])
    assert main(["report", str(IN)]) == 0
    assert "\x1b" not in capsys.readouterr().out + PAGE.read_text()
    assert ("<script" in PAGE.read_text(), unescape(PAGE.read_text()).count(MARKUP)) == (False, 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize("width", [320, 1280])
def test_in_a_browser_the_page_fits_and_model_output_stays_text(report, width):
    name, value = "<img src=x>\u202e" + "W" * 300, "</bdi><script>\u202e" + "W" * 300
    callers = [row(caller == 7, caller=f"team-{caller}") for caller in range(20) for _ in range(12)]
    tasks = [row(task == value, extra={name: task}) for task in (value, "שלום") for _ in range(40)]
    report(
        [*STORED.read_text().splitlines(), *rows_of_markup(), calling(cut="w" * 128), *callers, *tasks],
        "--by",
        "caller",
        "--samples",
        "7",
        "--match",
        "contains",
    )
    # A frame can be narrower than a window, and lets a script outside the page look into it.
    Path("frame.html").write_text(f"""<iframe src="{PAGE}" width="{width}" height="800"></iframe><pre></pre><script>
        onload = () => {{
            const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
            const fetched = frames[0].performance.getEntriesByType("resource");
            document.querySelector("pre").textContent = JSON.stringify({{
                overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
                foreign: all("script, [src], [href]").length + fetched.length,
                charts: all("section svg").filter(svg => svg.getBoundingClientRect().height > 100).length,
                text: page.body.innerText,
                headline: all("h1")[0].innerText,
                first: all("section")[0].className,
                spilled: all(".group table").filter(table => table.offsetWidth > table.parentNode.clientWidth).length,
                bold: all(".group th").filter(th => getComputedStyle(th).fontWeight > 500).map(th => th.innerText),
                bars: all(".group")[0].querySelectorAll(".meter")[0].offsetWidth,
            }});
        }}</script>""")
    quiet = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", *quiet, "--allow-file-access-from-files"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={Path('profile').resolve()}", "--dump-dom", Path("frame.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert (seen["overflow"], seen["foreign"], seen["charts"]) == (0, 0, 5)
    assert seen["text"].count(MARKUP) == 6
    assert seen["headline"].startswith("100% of answers were truncated where <img src=x>\\u202eWWW")
    assert (seen["first"], seen["spilled"], "\u202e" in seen["text"]) == ("group", 0, False)
    assert (seen["bold"][0][:14], "team-7" in seen["bold"], "team-8" in seen["bold"]) == ("</bdi><script>", True, False)
    assert seen["bars"] > 200 or width < 400


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_million_rows_are_summarised_in_bounded_memory():
    def varied(index, count):
        time = datetime.fromtimestamp(1.7e9 + 7 * index, UTC).isoformat()
        fields = {"prompt_tokens": index, "max_tokens": index, "model": f"m{index}", "text": "word", "score": index % 2}
        # One bad caller among hundreds appears in the last 2% of the file, among callers who come only once.
        caller = "late" if index % 100 == 0 and index > 0.98 * count else f"c{index % 301 if index % 3 else -index}"
        return row(index % 10 == 0, index, time=time, caller=caller, extra={"ticket": f"t{index}"}, **fields)

    def peak_megabytes(count):
        write(varied(index, count) for index in range(count))
        script = "from service.commands import main; main(); print(open('/proc/self/status').read())"
        out = subprocess.check_output([sys.executable, "-c", script, "report", IN], text=True)
        IN.unlink()
        assert f"{count // 10:,} of {count:,} truncated" in out
        assert ('where caller is "late"' in out) == (count > 100_000)
        return int(re.search(r"VmHWM:\s*(\d+)", out)[1]) / 1024

    few, many = peak_megabytes(20_000), peak_megabytes(1_000_000)
    print(f"peak memory: {few:.0f} MB for 20,000 rows, {many:.0f} MB for a million")
    assert many < few + 6
    assert PAGE.stat().st_size < 100_000
