"""A program written against a release keeps working. A line is never taken out of a release's file."""

from pathlib import Path

import pytest

from tests.released import surface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


def lost(part, facts):
    """The lines of this part of any release that are true no longer."""
    sections = [section.splitlines() for file in RELEASES for section in f"\n{file.read_text()}".split("\n# ")[1:]]
    released = {line for title, *lines in sections if title == part for line in lines}
    assert released
    return sorted(released - set(facts))


@pytest.mark.parametrize(
    ("part", "facts"), [("python", surface.python_facts), ("proto", surface.proto_facts), ("flags", surface.flag_facts)]
)
def test_released_names_signatures_and_defaults_stay(part, facts):
    assert lost(part, facts()) == []


def test_released_routes_reply_fields_records_and_metrics_stay(tmp_path):
    assert lost("server", surface.server_facts(tmp_path)) == []
