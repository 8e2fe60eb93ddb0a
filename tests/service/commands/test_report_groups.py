import json
import math
import random
import re
from html import unescape
from pathlib import Path
from unittest.mock import ANY

import pytest
from scipy import stats

from service.commands import main
from service.commands.report import groups
from service.commands.report.contrasts import compare, log_tail
from service.commands.report.groups import Group, GroupTally
from service.commands.report.rows import AnswerRecord
from tests.service.commands.reporting import IN, MARKUP, PAGE, folder, report, row, write

# The fixtures, which pytest finds by name.
__all__ = ["folder", "report"]


def tasks(each=20):
    return [
        row(task == "reply", id=f"{task}{number}", extra={"task": task, "language": "ab"[number % 2]})
        for number in range(each)
        for task in ("title", "reply")
    ]


def counts(table):
    return {each["value"]: (each["truncated"], each["rows"]) for each in table["values"]}


def standouts(summary):
    return {
        table["column"]: [each["value"] for each in table["values"] if each["stands_out"]]
        for table in summary["groups"]
    }


def page_text():
    return unescape(re.sub("</?bdi.*?>", "", PAGE.read_text()))


def tally_of(rows):
    """From pairs of whether a row was truncated and its fields, without the cost of a file."""
    tally = GroupTally((), "score")
    for cut, fields in rows:
        tally.add(AnswerRecord(IN, 1, "EOS", cut, False, False, False, 1, 1, 0, 1, None, None, {}, None, fields))
    return tally


@pytest.mark.parametrize("each", [6, 200])
def test_the_first_thing_read_names_the_group_that_is_cut(report, capsys, each):
    _, summary, _ = report(tasks(each))
    [table] = summary["groups"]
    assert (table["column"], counts(table)) == ("task", {"reply": (each, each), "title": (0, each)})
    assert [value["stands_out"] for value in table["values"]] == ["higher", None]
    main(["report", str(IN)])
    sentence = '100% of answers were truncated where task is "reply", against 0% where it is "title"'
    assert capsys.readouterr().out.splitlines()[0] == sentence
    assert f"<h1>{sentence}</h1>" in page_text()


@pytest.mark.parametrize(
    ("form", "column"),
    [
        ("{task}-{n:02}", "id.prefix"),
        ("{task}{n}", "id.prefix"),
        ("{task}/3fa{n}c", "id.prefix"),
        ("t{n}_{task}", "id.suffix"),
    ],
)
def test_a_kind_of_prompt_that_only_the_ids_show_is_found(report, form, column):
    rows = [row(task == "reply", id=form.format(task=task, n=n)) for n in range(10) for task in ("reply", "title")]
    assert standouts(report(rows)[1]) == {column: ["reply"]}
    assert counts(report(rows, "--by", column)[1]["by"][0]) == {"reply": (10, 10), "title": (0, 10)}


def test_columns_that_repeat_one_split_do_not_hide_it_in_a_small_file(report):
    rows = [row(task == "reply", id=task, extra={"task": task, "team": task[0]}) for task in ("reply", "title") * 5]
    assert standouts(report(rows)[1]) == {"task": ["reply"]}


def test_ids_free_text_tiny_groups_and_outcomes_are_not_findings(report):
    def decoys(number, cut):
        extra = {"ticket": number, "note": f"{cut} " * 40, "rare": "x" if number in (1, 3, 5, 7) else "y"}
        extra |= {"Score": int(cut), "mark": int(cut), "ending": "length" if cut else "stop", "old": {"truncated": cut}}
        extra |= {"answer_length": 64 if cut else 9, "only_when_cut": f"u{number}" if cut else None}
        added = {"is_correct": not cut, "judge": {"verdict": str(cut)}, "n_words": 50 if cut else 7}
        return row(cut, 64 if cut else 9, landed=cut, seconds=2 + cut, text=str(cut), extra=extra, **added)

    assert report([decoys(number, number % 2 == 1) for number in range(200)], "--score", "mark")[1]["groups"] == []


def test_an_inputs_own_reason_is_a_column_like_any_other(report):
    rows = [row(why == "refund", extra={"reason": why}) for why in ("refund", "thanks") * 10]
    summary = report(rows, "--by", "reason")[1]
    assert (standouts(summary), counts(summary["by"][0])["EOS"]) == ({"extra.reason": ["refund"]}, (0, 10))


def test_nested_and_missing_values_are_groups(report):
    absent = [{}, {"meta": None}, {"meta": {"lang": None}}, {"meta": {"lang": " "}}] * 5
    rows = [row(True, extra=extra) for extra in absent] + [row(extra={"meta": {"lang": "(missing)"}})] * 20
    summary = report(rows, "--by", "meta")[1]
    assert counts(summary["groups"][0]) == {None: (20, 20), "(missing)": (0, 20)}
    assert counts(summary["by"][0])['{"lang": "(missing)"}'] == (0, 20)
    assert "is missing, against 0%" in PAGE.read_text()


def test_spellings_of_a_typed_value_are_one_group_but_callers_are_exact(report):
    rows = [row(caller=name, extra={"task": name}) for name in ("café", "café", "Café ", "cafe\u0301", "ｃａｆé")]
    by_task, by_caller = report(rows, "--by", "task", "--by", "caller")[1]["by"]
    assert (counts(by_task), len(counts(by_caller))) == ({"café": (0, 5)}, 4)


def test_the_strongest_column_leads_and_one_that_picks_the_same_rows_is_only_named(report):
    draw, rows = random.Random(0), []
    for number in range(2000):
        part, weak = number % 10, number // 10 % 2
        extra = {"weak": weak, "part": part, "task": "reply" if part < 3 else "title"}
        rows.append(row(draw.random() < 0.05 + 0.6 * (part < 3) + 0.2 * weak, extra=extra))
    summary = report(rows)[1]
    assert list(standouts(summary).items()) == [("task", ["reply"]), ("weak", ["1"])]
    assert summary["groups"][0]["same_rows"] == [{"column": "part", "values": ANY}]


def test_a_caller_is_named_before_the_budget_that_only_it_uses(report):
    rows = [row(caller == 7, caller=f"c{caller}", max_tokens=8 if caller == 7 else 64) for caller in range(20)] * 10
    assert standouts(report(rows)[1]) == {"caller": ["c7"]}
    assert "The same rows stand out where max_tokens is 8." in page_text()


def test_several_files_are_compared_by_what_was_set_and_by_name(report):
    Path("other.jsonl").write_text(f"{json.dumps(row(True, max_tokens=8))}\n" * 20)
    write([row()] * 20)
    assert main(["report", str(IN), "other.jsonl"]) == 0
    assert "Truncation by <bdi>max_tokens</bdi>" in PAGE.read_text()
    assert 'The same rows stand out where file is "other.jsonl".' in page_text()


def test_a_small_bad_group_is_not_hidden_by_a_large_one(report):
    rates = {"large": (1000, 1000), "small": (30, 100)} | {f"good{number}": (1, 100) for number in range(10)}
    rows = [row(number < cut, caller=name) for name, (cut, size) in rates.items() for number in range(size)]
    summary = report(rows)[1]
    assert standouts(summary) == {"caller": ["large", "small"]}
    assert summary["groups"][0]["other"] == {"rows": 1000, "truncated": 10}
    assert '100% of answers were truncated where caller is "large", against 3.6% elsewhere' in page_text()


def test_one_good_group_among_bad_ones_stands_out(report):
    [table] = report([row(caller != 3, caller=caller) for caller in range(30) for _ in range(10)])[1]["groups"]
    assert [(each["value"], each["stands_out"]) for each in table["values"]] == [("3", "lower")]


def test_a_difference_that_is_sure_but_slight_is_no_finding():
    def finds(low, high):
        rows = [(number % 100 < rate, {"caller": rate}) for rate in (low, high) for number in range(10_000)]
        return bool(compare(tally_of(rows)).findings)

    assert (finds(20, 24), finds(1, 3)) == (False, True)


@pytest.mark.parametrize("reports", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_chance_alone_gives_a_finding_in_at_most_one_report_of_a_hundred(reports):
    draw, found = random.Random(0), 0
    sizes = {f"c{index}": size for index, size in enumerate((2, 2, 2, 2, 3, 3, 4, 6, 10, 25))}
    for _ in range(reports):
        rate, count = draw.choice([0.05, 0.3, 0.5]), draw.choice([40, 150, 400])
        cells = ({name: int(draw.random() * size) for name, size in sizes.items()} for _ in range(count))
        found += bool(compare(tally_of((draw.random() < rate, fields) for fields in cells)).findings)
    assert found <= reports // 100


@pytest.mark.parametrize(("rows", "cut", "group"), [(10, 5, (5, 5)), (60, 21, (20, 9)), (10**6, 10**4, (10**5, 1100))])
def test_the_tail_is_scipys(rows, cut, group):
    expected = stats.hypergeom.sf(group[1] - 1, rows, cut, group[0])
    assert math.exp(log_tail(Group(*group), Group(rows, cut))) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("strangers", [False, True])
def test_one_bad_caller_among_hundreds_is_found_though_it_comes_late(monkeypatch, strangers):
    monkeypatch.setattr(groups, "MOST_VALUES", 1024)
    draw = random.Random(0)
    names = [f"once{number}" if strangers and number % 2 else f"c{draw.randrange(400)}" for number in range(12_000)]
    names[-1200::40] = ["late"] * 30
    tally = tally_of((draw.random() < (0.7 if name == "late" else 0.05), {"caller": name}) for name in names)
    [table] = compare(tally).findings
    assert (table.standouts, table.exact, len(table.groups) <= 1024) == (["late"], not strangers, True)
    assert None not in table.groups


def test_columns_named_by_ids_do_not_crowd_out_a_late_one(report):
    rows = [row(extra={"seen": {f"{number}{key}": 1 for key in "abc"}}) for number in range(600)]
    _, summary, said = report(rows + tasks(300))
    assert (standouts(summary)["task"], "too many columns" in said) == (["reply"], True)
    assert None not in counts(summary["groups"][0])


def test_a_table_is_given_for_each_column_asked_for(report):
    rows = [*tasks(), row(extra={"language": 12}), row(True, extra={"language": 12.0}, tool_calls=[{"name": "ls"}])]
    by = report(rows, *(f"--by={name}" for name in ("Language", "extra.language", "reason", "tool_calls")))[1]["by"]
    assert {table["column"]: counts(table) for table in by} == {
        "language": {"a": (10, 20), "b": (10, 20), "12": (1, 2)},
        "reason": {"MAX_TOKENS": (21, 21), "EOS": (0, 21)},
        "tool_calls": {"1": (1, 1), None: (20, 41)},
    }


def test_a_quantity_is_grouped_in_ranges_and_a_numbered_user_is_not(report):
    rows = [row(budget < 200, max_tokens=budget, extra={"user": budget % 50}) for budget in range(100, 700)]
    summary = report(rows, "--by", "user")[1]
    assert standouts(summary) == {"max_tokens": ["100 to under 200"]}
    assert (counts(summary["groups"][0])["600 or more"], len(summary["by"][0]["values"])) == ((0, 100), 50)


def test_an_unknown_column_is_an_error_that_lists_those_there_are(report):
    status, summary, said = report([*tasks(), row(extra={"\x1b[2J": 1})], "--by", "tusk")
    assert (status, summary, PAGE.exists(), said.count("\n"), "\x1b" in said) == (1, None, False, 1, False)
    assert all(name in said for name in ("'tusk'", "task", "language", "max_tokens", "completion_tokens"))


@pytest.mark.parametrize(
    "text", [MARKUP[:30], "\x1b]0;x\x07\x9b2J", "a\u202eb\u2066", "a\nb\u2028c", "\ud800", "x" * 2000]
)
def test_names_and_values_stay_one_short_line_of_text(capsys, text):
    write(row(value == "a", extra={text: text + value}) for value in "ab" * 20)
    assert main(["report", str(IN), "--by", text]) == 0
    lines, page = capsys.readouterr().out.split("\n"), PAGE.read_text()
    assert all(line.isprintable() and len(line) < 250 for line in lines)
    assert sum("20 of 20" in line or " 0 of 20" in line for line in lines) == 2
    assert (page.replace("\n", "").isprintable(), "</svg></style>" in page, len(page) < 30_000) == (True, False, True)
