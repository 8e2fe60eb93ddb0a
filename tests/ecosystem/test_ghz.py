"""ghz, as the manual shows it: with no proto file."""

import json
import shlex

import pytest

from tests.ecosystem.programs import ROOT, required, run
from tests.manual import aimed_at, blocks, read
from tests.running import SMOL, serving

pytestmark = pytest.mark.slow


def test_the_command_in_the_manual_needs_only_reflection():
    ghz = required("ghz", ROOT / ".tools/bin", "run `make load-short`")
    command = blocks(read("docs/load-testing.md"), "sh")[0].replace("\\\n", "")
    with serving(SMOL) as server:
        report = run(ghz, "--format", "json", *shlex.split(aimed_at(server, command))[1:])
    assert json.loads(report)["statusCodeDistribution"] == {"OK": 20}
