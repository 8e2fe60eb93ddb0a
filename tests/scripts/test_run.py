"""`make run`: which settings the server gets."""

import pytest

from scripts.run import EXAMPLE, example, first_try_flags, first_try_settings, runs_without_torch
from tests.running import SMOL
from tests.service.settings.parsing import settings


def settings_of(flags, variables):
    return settings(*first_try_flags(first_try_settings(flags, variables)), *flags, **variables)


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


def test_http_is_strict_unless_the_user_says_otherwise(tmp_path):
    (config := tmp_path / "c.yaml").write_text("strict-http: false")
    assert settings_of([], {}).strict_http
    assert not settings_of(["--no-strict-http"], {}).strict_http
    assert not settings_of([], {"STOPLINE_STRICT_HTTP": "0"}).strict_http
    assert not settings_of(["--config", str(config)], {}).strict_http


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--host 0.0.0.0", "{}"),
        ("--host ::1", "{} --server '[::1]:50051'"),
        ("--host 127.0.0.2 --port 0", "{} --server 127.0.0.2:PORT"),
        ("--token-file t --tls-cert c --tls-key k", "STOPLINE_TOKEN=TOKEN {} --tls-ca CA_FILE"),
    ],
)
def test_the_example_reaches_the_server_that_was_asked_for(flags, shown):
    assert example(settings(*flags.split())) == shown.format(EXAMPLE)


@pytest.mark.parametrize(
    ("flags", "can"),
    [
        ([], True),
        ([SMOL, "--quantize", "q4_0", "--port", "0"], True),
        (["openai-community/gpt2"], False),
        (["--adapter", "mine"], False),
        (["--backend", "torch"], False),
        (["--dtype", "half"], False),
        (["-tp", "2"], False),
    ],
)
def test_only_smollm2_on_the_kernels_starts_before_torch_is_installed(flags, can):
    assert runs_without_torch(first_try_settings(flags, {})) is can
