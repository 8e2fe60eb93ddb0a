import pytest

from service.commands import main
from service.errors import CannotStart
from tests.service.settings.parsing import settings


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


def test_sampling_defaults_add_up_over_repeated_flags():
    given = settings("--sampling-defaults", "temperature=0.2, top-k=-1", "--sampling-defaults", "min_p=1e-2")
    assert dict(given.sampling_defaults) == {"temperature": 0.2, "top_k": 0, "min_p": 0.01}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temp=1", "'temp' is not one of temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, freq"),
        ("top_p=1.5", "top_p is '1.5' but must be a number from 0 to 1"),
        ("temperature=nan", "temperature is 'nan' but must be a number"),
        ("top_k=2.5", "top_k is '2.5' but must be a whole number"),
        ("temperature=0,2", "'2' is not like temperature=0.2,top_p=0.9"),
        ("top_p=1,top_p=0.5", "top_p is given twice"),
    ],
)
def test_a_bad_sampling_default_is_refused_with_the_settings(text, cause):
    with pytest.raises(CannotStart, match=cause):
        settings(STOPLINE_SAMPLING_DEFAULTS=text)
