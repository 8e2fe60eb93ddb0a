import argparse

import pytest

from service.commands import main
from service.errors import CannotStart
from service.settings import add_flags, read_settings


def settings(*flags, **environment):
    add_flags(parser := argparse.ArgumentParser())
    return read_settings(parser.parse_args(flags), environment)


def test_origins_are_spelled_as_a_browser_sends_them():
    flags = ["--cors-origins", "HTTPS://App.example:443/, http://[::1]:3000", "--cors-origins", "tauri://localhost,*"]
    assert settings(*flags).cors_origins == ("https://app.example", "http://[::1]:3000", "tauri://localhost", "*")
    assert settings().cors_origins == ()


@pytest.mark.parametrize(
    "origin", ["app.example", "localhost:3000", "https://*.example", "https://a.example/page", "null", "http://a:65536"]
)
def test_an_origin_that_no_browser_would_send_stops_the_start(origin):
    with pytest.raises(CannotStart) as caught:
        settings(STOPLINE_CORS_ORIGINS=f"https://fine.example,{origin}")
    assert str(caught.value).startswith(f"STOPLINE_CORS_ORIGINS: {origin!r} is not an origin: give")


def test_a_quantized_type_may_be_spelled_as_in_a_files_name():
    assert settings("--quantize", "Q4_0").quantize == settings(STOPLINE_QUANTIZE="q4_0").quantize == "q4_0"
    assert (settings().quantize, settings().kv_cache_dtype) == (None, "auto")


@pytest.mark.parametrize("command", ["serve", "doctor", "chat", "batch in out", "calibrate in"])
def test_an_empty_adapter_is_refused_and_not_taken_for_none(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "--adapter", "", "--help"])
    assert "argument --adapter: the name is empty" in capsys.readouterr().err
