"""The --config file."""

import argparse
import json
from pathlib import Path

import pytest

from service.commands.private_server import private_settings
from service.errors import CannotStart
from service.settings import Settings
from tests.manual import examples
from tests.service.settings.parsing import settings

PLAIN = "model: a/b\nmax_model_len: 8K\nserved-model-name: [é, 😀]\nsampling-defaults:\n  top_p: 0.5\nstrict-http: on"
AS_JSON = {
    "model": "a/b",
    "max-context": 8192,
    "served_model_name": ["é", "😀"],
    "override-generation-config": {"top_p": 0.5, "top_k": None},
    "strict_http": True,
    "revision": None,
}


@pytest.fixture
def config(tmp_path):
    def write(content):
        (path := tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [PLAIN, "\ufeff---\n" + PLAIN.replace("\n", "\r\n"), PLAIN.encode("utf-16"), json.dumps(AS_JSON, indent="\t")],
)
def test_a_file_gives_the_same_settings_however_it_was_saved(config, content):
    assert settings("--config", config(content)) == Settings(
        model="a/b",
        max_context=8192,
        served_model_name=("é", "😀"),
        sampling_defaults=(("top_p", 0.5),),
        strict_http=True,
    )


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(config):
    path = config("model: a\nthreads: 1\nmax-running: 1\nmax-tokens: 1\nlog-prompts: true\nmodel-aliases: [x]")
    variables = {"STOPLINE_CONFIG": str(path), "STOPLINE_THREADS": "2", "STOPLINE_MAX_RUNNING": "2"}
    given = settings("b", "--threads", 3, "--no-log-prompts", "--model-aliases", "y", **variables)
    assert given == Settings(model="b", threads=3, max_running=2, max_tokens=1, model_aliases=("y",))


@pytest.mark.parametrize("text", ["1e3", "0123", "1.10", "2025-01-31", "no", "12:30"])
def test_yaml_does_not_change_a_values_type(config, text):
    given = settings("--config", config(f"revision: {text}\nspeculation: off\nenable-prefix-caching: no"))
    assert given == Settings(revision=text, speculation="off", prefix_caching=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max-contxt: 8", "line 2: max-contxt: there is no such setting: did you mean max-context?"),
        ("threads: 1\nthreads: 1", "line 3: threads: line 2 sets this too"),
        ("max-context: 8\nmax_model_len: 9", "line 3: max_model_len: line 2 sets this too"),
        ("sampling-defaults: {top_p: 1, top_p: 0}", "line 2: sampling-defaults: top_p is given twice"),
        ("threads: 1.5", "line 2: threads: '1.5' is not a whole number"),
        ("threads: [1]", "line 2: threads: YAML reads a list"),
        ("chat-template: {{ messages }}", "line 2: chat-template: YAML reads a mapping"),
        ("token-file:", "line 2: token-file: a value is missing"),
        ("adapter: !ENV hush", "line 2: adapter: YAML tags are not read"),
        ("cors-origins: *", "line 2: a value that starts with * needs quotes"),
        ("sampling-defaults:\n\ttop_p: 1", "line 3: YAML does not allow a tab"),
        ("---\nthreads: 1", "line 2: a second YAML document"),
        ("api-key: hush", "line 2: api-key: put the key in a file"),
        ("api-key: 'hush\nthreads: 1", "line 2: this is not YAML or JSON"),
        ("api-key=hush: 1", "line 2: api-key: a key must be a setting's name"),
        ("enforce-eager: true\nport: 8080", "line 3: port: vLLM's --port is the HTTP port"),
        ("config: other.yaml", "line 2: config: there is no such setting"),
        ("token-file: c.yaml", "line 2: c.yaml is beside this file, but a relative path starts at the working"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(config, content, cause):
    with pytest.raises(CannotStart) as caught:
        settings("--config", path := config(f"model: m\n{content}"))
    assert f"{path}, {cause}" in str(caught.value)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no settings"),
        ("---\n# model: m", "has no settings"),
        ("STOPLINE_MODEL=m", "line 1: write each setting like"),
        ("\nmodel: é".encode("latin-1"), "line 2: this is not UTF-8"),
        ("model: m".encode("utf-16-le"), "line 1: this has a control character"),
        ("```yaml\nmodel: m\n```", "line 1: take out the Markdown fence"),
        ("model:\xa0m\nthreads: 1", "line 1: a no-break space"),
        ("a: 1\nb: 2", "2 keys need a change"),
    ],
)
def test_a_file_that_is_no_config_is_refused(config, content, cause):
    with pytest.raises(CannotStart, match=cause):
        settings("--config", config(content))


def test_a_private_server_takes_a_files_model_settings_but_not_how_it_listens(config, monkeypatch):
    public = "host: 0.0.0.0\nport: 8000\nprobe-port: 9\nssl-keyfile: k\ntoken-file: t\ncors-origins: '*'\nthreads: 3"
    monkeypatch.setenv("STOPLINE_CONFIG", str(config(public)))
    monkeypatch.setenv("STOPLINE_TLS_CERT", "c")
    flags = argparse.Namespace(model="m", adapter=None, serve_flags="")
    assert private_settings(flags) == Settings(model="m", port=0, http_port=0, threads=3)
    flags.serve_flags = "--token-file own"
    assert private_settings(flags).token_file == Path("own")


def test_the_manuals_example_works(config):
    given = settings("--config", config(examples("docs/operating.md", "yaml")["A config file"]))
    assert dict(given.sampling_defaults) == {"temperature": 0.2, "top_p": 0.9}
