"""Rows for `stopline report`, and a fixture that runs it on them."""

import json
from pathlib import Path

import pytest

from service.commands import main

IN, PAGE = Path("in.jsonl"), Path("in.report.html")
MARKUP = '"></p></svg></style></title><script>document.title="ran"</script><img src="data:,"> {{ 7*7 }} &amp;'


def row(truncated=False, tokens=10, **fields):
    usual = {"version": 1, "time": "2026-01-02T03:04:05.000Z", "prompt_tokens": 5, "max_tokens": 64}
    ending = {"reason": "MAX_TOKENS" if truncated else "EOS", "truncated": truncated, "completion_tokens": tokens}
    return usual | ending | fields


def write(rows):
    with IN.open("w") as file:
        file.writelines((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in rows)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(capsys):
    def report(rows, *words):
        write(rows)
        status = main(["report", str(IN), "--json", *words])
        out, err = capsys.readouterr()
        return status, json.loads(out or "null"), err

    return report
