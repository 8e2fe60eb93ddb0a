"""What a program can rely on, as lines of text. docs/api.md says what is public.

Each line is one fact that a compatible change cannot make false, so a release's lines must be among today's.
At a release, `python -m tests.released.surface > tests/released/VERSION.txt` records them.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import stopline
import stopping
from service.commands import COMMANDS
from service.settings import read_settings, variable_of, vllm
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import AS_PERSON, CHAT, ENDLESS, THINKS, WRITES_JSON
from tests.end_to_end.web import CHATS, COMPLETIONS, ask
from tests.running import PATIENCE, STOPLINE, serving
from tests.scripted import chain

# The docs leave these to the server, and only a client makes a stream.
PRIVATE = re.compile(
    r"Generation\.(free_run|look_ahead|heeds|room_to_close)|\bcompiled=|format_vocabulary|Stream\.__init__|is a object"
    r"|Tools\.(enforces|may_call)|InvalidRequest\.(code|field|phrase)"
)
# Set on an instance, where a class does not show them.
ATTRIBUTES = ("pieces", "special", "warnings", "started", "finish", "code", "details", "retry_after")
PROTOCOLS = ("init", "len", "iter", "next", "aiter", "anext", "enter", "exit", "aenter", "aexit")

OPENAI_FIELDS = {
    "model": "alias",
    "max_tokens": 9,
    "stop": ["x"],
    "temperature": 0,
    "top_p": 0.5,
    "seed": -1,
    "n": 2,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {"5": 1},
    "max_completion_tokens": 9,
    "response_format": {"type": "text"},
    "user": "u",
    "metadata": {},
    "safety_identifier": "s",
    "store": False,
    "service_tier": "auto",
    "prediction": {},
    "prompt_cache_key": "k",
    "tools": [],
    "tool_choice": "none",
}
EXTRA_FIELDS = {
    "top_k": -1,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "stop_token_ids": [7],
    "stop_patterns": ["x+y"],
    "include_stop_str_in_output": True,
    "ignore_eos": True,
    "min_tokens": 1,
    "land_within": 2,
    "max_time_ms": 10**6,
    "fail_on_truncation": False,
    "repetition": {"max_period": 2, "repeats": 9},
    "eos_bias": 0.1,
    "trace_eos": True,
    "eos_ramp": {"start_tokens": 1, "target_tokens": 99, "bias": 1},
    "resumable": True,
    "cache_salt": "s",
    "reasoning": {"open": "<think>", "close": "</think>", "max_tokens": 9, "answer_reserve": 1},
}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def python_facts():
    for package in (stopline, stopping):
        for name in package.__all__:
            facts = _class_facts(f"{package.__name__}.{name}", getattr(package, name))
            yield from (fact for fact in facts if not PRIVATE.search(fact))
    vocabulary = stopping.Vocabulary([b"a"])
    generation = stopping.Generation(stopping.Model(vocabulary, frozenset(), 2), stopping.Rules(), [0])
    # A stream calls nobody until it is read.
    stream = stopline.Stream(pb.Start(), iter(()), None, ())
    for made in (vocabulary, generation, stream, stopline.Error(None, "")):
        yield from (f"a {type(made).__name__} has .{name}" for name in vars(made) if name in ATTRIBUTES)


def _class_facts(name, kind):
    yield name
    if inspect.isfunction(kind):
        yield from _signature_facts(name, kind)
        return
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__ if base.__module__ == "builtins")
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
    if issubclass(kind, tuple):
        # Callers unpack these, so they cannot grow.
        yield f"{name} unpacks as {', '.join(kind._fields)}"
        yield from _signature_facts(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("stopline.", "stopping."))]
    for member in {member for base in ours for member in vars(base)}:
        if not member.startswith("_") or member in [f"__{protocol}__" for protocol in PROTOCOLS]:
            yield f"{name}.{member}"
            if inspect.isfunction(value := getattr(kind, member)) or inspect.ismethod(value):
                yield from _signature_facts(f"{name}.{member}", value)


def _signature_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}() {'is async and ' * inspect.iscoroutinefunction(function)}needs only ({', '.join(needed)})"
    for place, p in enumerate(parameters):
        given = f"{p.name}={p.default!r}" if p.default is not p.empty else p.name
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name}() takes {p.kind.description} arguments"
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            yield f"{name}() takes {given}"
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.POSITIONAL_ONLY):
            yield f"{name}() takes {given} at {place}"


def proto_facts():
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else f"type {field.type}"
            label = "repeated " if field.is_repeated else "optional " * field.has_presence
            yield f"{message.name}.{field.name} = {field.number}, {label}{kind}"
    yield from (f"{name} = {number}" for name, number in pb.FinishReason.items())
    for method in pb.DESCRIPTOR.services_by_name["GenerationService"].methods:
        yield f"{method.full_name}({method.input_type.name}) gives {method.output_type.name}"


def flag_facts():
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"service.commands.{command}").add_flags(parser)
        yield f"{command} needs only ({', '.join(action.metavar for action in parser._actions if action.required)})"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"{command} {flag}: {type(action).__name__.strip('_')}, default {action.default!r}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
        if command == "serve":
            yield from (f"serve takes vLLM's --{flag} as {setting}" for flag, setting in vllm.SAME.items())
            defaults = read_settings(parser.parse_args([]), {})
            for setting in dataclasses.fields(defaults):
                yield f"{variable_of(setting)}: default {getattr(defaults, setting.name)!r}"
                choices = setting.metadata["metavar"].split("|")
                yield from (f"{variable_of(setting)}={setting.metadata['read'](c)}" for c in choices if choices[1:])


def server_facts(folder):
    """What a server of the chain model, and the commands that call it, write."""
    chain.build(model := folder / "model")
    with serving(model, "--threads", 1, "--model-aliases", "alias", "--request-log", folder / "log") as server:
        yield from _http_facts(server)
        yield from _command_facts(server, folder)
        for family in text_string_to_metric_families(server.get("/metrics")):
            for sample in family.samples if family.name.startswith("stopline") else ():
                # A new label would break the queries that match on the whole set.
                yield f"metric {sample.name}{{{','.join(sorted(sample.labels))}}} is a {family.type}"
                yield from (f"metric {sample.name} has {label}={value}" for label, value in sample.labels.items())
    yield from _shape("request log", _lines((folder / "log").read_text()))


def _http_facts(server):
    for path in ("/health", "/live", "/metrics", "/v1/models", "/v1/models/alias", "/v1/models/other", "/other", CHATS):
        reply = ask(server, path, method="GET")
        yield from _reply_facts(f"GET {path}", reply)
    for key, value in (OPENAI_FIELDS | EXTRA_FIELDS).items():
        for path, given in ((CHATS, CHAT), (COMPLETIONS, {"prompt": THINKS})):
            yield f"POST {path} with {key}: {ask(server, path, given | {'max_tokens': 9, key: value}).status}"
    scored = {"trace_eos": True, "reasoning": {}}
    cut = {"prompt": ENDLESS, "max_tokens": 2}
    token = ask(server, COMPLETIONS, cut | {"resumable": True}).json["choices"][0]["finish"]["resume_token"]
    requests = {
        "a chat": (CHATS, CHAT | scored | {"logprobs": True, "top_logprobs": 1}),
        "a chat's trace": (CHATS, CHAT | {"reasoning": {"open": "One", "close": "four"}}),
        "a completion": (COMPLETIONS, {"prompt": THINKS, "logprobs": 0, "echo": True} | scored),
        "a landing": (COMPLETIONS, {"prompt": WRITES_JSON, "max_tokens": 12, "format": AS_PERSON}),
        "a resume": (COMPLETIONS, {"resume_token": token, "max_tokens": 2}),
        "a failed truncation": (COMPLETIONS, cut | {"fail_on_truncation": True}),
        "a bad field": (COMPLETIONS, cut | {"min_tokens": 3}),
        "an unknown field": (COMPLETIONS, cut | {"never_a_field": 1}),
        "a long prompt": (COMPLETIONS, {"prompt": [1] * chain.CONTEXT}),
    }
    response, message = {"input": CHAT["messages"]}, CHAT | {"model": "alias", "max_tokens": 99}
    for name, (path, body) in {
        "a response": ("/v1/responses", response),
        "a cut response": ("/v1/responses", response | {"max_output_tokens": 2}),
        "a bad response": ("/v1/responses", response | {"never_a_field": 1}),
        "a message": ("/v1/messages", message),
        "a cut message": ("/v1/messages", message | {"max_tokens": 2}),
        "a bad message": ("/v1/messages", message | {"never_a_field": 1}),
    }.items():
        yield from _reply_facts(name, ask(server, path, body))
        yield from _reply_facts(f"{name}, streamed", ask(server, path, body | {"stream": True}))
    counts = {"/v1/messages/count_tokens": CHAT, "/tokenize": {"prompt": THINKS}, "/detokenize": {"tokens": [5]}}
    for path, body in counts.items():
        yield from _reply_facts(f"POST {path}", ask(server, path, body))
    for name, (path, body) in requests.items():
        yield from _reply_facts(name, ask(server, path, body))
        yield from _reply_facts(f"{name}, streamed", ask(server, path, body | STREAMED))


def _reply_facts(name, reply):
    kind = reply.headers["content-type"].partition(";")[0]
    yield f"{name}: {reply.status} {kind}"
    yield from (f"{name}: header {header}" for header in ("x-request-id", "allow") if header in reply.headers)
    if reply.body.startswith(b"event: "):
        for event, data in re.findall(r"(?m)^event: (.*)\ndata: (.*)", reply.body.decode()):
            yield from _shape(f"{name}, {event}", [json.loads(data)])
    elif kind != "text/plain":
        yield from _shape(name, reply.events if kind == "text/event-stream" else [reply.json])


def _command_facts(server, folder):
    (prompts := folder / "prompts.txt").write_text(f"{THINKS}\n" * 30 + f"{ENDLESS}\n")
    where, budget, results = ("--server", server.address), ("--max-tokens", "12"), folder / "results.jsonl"
    for words in (
        ("generate", ENDLESS, "--raw", "--json", "--logprobs", "1", "--trace-eos", *budget, *where),
        ("batch", prompts, results, "--raw", "--trace-eos", *budget, *where),
        ("report", results, "--json", "--no-html", "--by", "reason"),
        ("calibrate", prompts, "--raw", "--json", "--target-truncation", "30%", *budget, *where),
        ("doctor", "--json", *where),
    ):
        done = subprocess.run([STOPLINE, *words], capture_output=True, text=True, timeout=PATIENCE)
        yield f"{words[0]} exits with {done.returncode}"
        written = results.read_text() if words[0] == "batch" else done.stdout
        yield from _shape(words[0], _lines(written) if words[0] in ("generate", "batch") else [json.loads(written)])


def _lines(text):
    return [json.loads(line) for line in text.splitlines()]


def _shape(name, values, path=""):
    """The type at each path in some JSON values. Where programs switch on the value, the value."""
    for value in values:
        is_word = path.endswith((".object", ".type", ".code", ".param", "reason", ".role", ".status", ".version"))
        if isinstance(value, dict):
            # The keys of a completion's top_logprobs are tokens.
            for key, item in value.items():
                yield from _shape(
                    name, [item], f"{path}.{'*' if path.endswith('.top_logprobs[]') and 'token' not in value else key}"
                )
        elif isinstance(value, list):
            yield from _shape(name, value, f"{path}[]")
        elif value is not None:
            kind = {bool: "true or false", str: "a string"}.get(type(value), "a number")
            yield f"{name}: {path or 'an event'} is {json.dumps(value) if is_word or not path else kind}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"python": python_facts(), "proto": proto_facts(), "flags": flag_facts()}
        for part, facts in (parts | {"server": server_facts(Path(scratch))}).items():
            print(f"# {part}", *sorted(set(facts)), sep="\n")
