"""The alert rules, through Prometheus' own parser and evaluator."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deployment.manifests import installed, read

RULES = read("components/alerts/rules.yaml")["spec"]
CASES = Path(__file__).with_name("alert_cases.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["check rules rules.yaml", f"test rules {CASES.name}"])
def test_promtool_passes_the_rules(tmp_path, arguments):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    shutil.copy(CASES, tmp_path)
    done = subprocess.run([installed("bin/promtool"), *arguments.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case_that_fires_it_and_one_that_does_not():
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    alerts = [rule["alert"] for group in RULES["groups"] for rule in group["rules"]]
    covered = {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases}
    assert covered == {(alert, fires) for alert in alerts for fires in (True, False)}
