"""`make run`: which settings the server gets."""

import argparse

import pytest

from scripts.run import first_try_flags
from service.settings import add_flags, read_settings
from tests.running import SMOL


def settings_of(flags, variables):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    given = read_settings(parser.parse_args(flags), variables)
    return read_settings(parser.parse_args([*first_try_flags(given), *flags]), variables)


@pytest.mark.parametrize(
    ("flags", "variables", "sampling"),
    [
        ([], {}, {"temperature": 0.2, "top_p": 0.9}),
        (["--port", "1", SMOL], {}, {"temperature": 0.2, "top_p": 0.9}),
        (["--port", "1", "Qwen/Qwen3-0.6B"], {}, {}),
        (["--model=Qwen/Qwen3-0.6B"], {}, {}),
        ([], {"STOPLINE_MODEL": "Qwen/Qwen3-0.6B"}, {}),
        (["--adapter", "mine"], {}, {}),
        (["--sampling-defaults", "top_k=5"], {}, {"top_k": 5}),
        ([], {"STOPLINE_SAMPLING_DEFAULTS": "temperature=1"}, {"temperature": 1}),
    ],
)
def test_only_smollm2_gets_its_cards_sampling_and_the_user_wins(flags, variables, sampling):
    assert dict(settings_of(flags, variables).sampling_defaults) == sampling


@pytest.mark.parametrize(("flags", "strict"), [([], True), (["--no-strict-http"], False)])
def test_http_is_strict_unless_a_flag_says_otherwise(flags, strict):
    assert settings_of(flags, {}).strict_http is strict
