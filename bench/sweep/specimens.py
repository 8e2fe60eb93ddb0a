"""Specimens: small valid requests that the sweep enlarges. A route's specimens cover every branch of its readers.

Over gRPC a specimen is a `Start`. The key `headers`, and `steers` for Generate, are not part of any message.
"""

import base64

from service.calls.resume import write_resume_token
from stopline.v1 import generation_pb2 as pb
from stopping import Snapshot

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
USER, TEXT = {"role": "user", "content": "hi"}, {"type": "text", "text": "hi"}


def resume_token(fingerprint, prompt=1, output=1, stops=()):
    start = pb.Start(tokens={"ids": [300] * prompt}, sampling={"seed": 1}, stopping={"ignore_eos": True})
    state = Snapshot(tokens=(300,) * output, stop_strings=tuple(stops), answer_sent=0, trace_sent=0)
    return write_resume_token(start.SerializeToString(), state, fingerprint)


def as_text(token):
    return base64.b64encode(token).decode()


def specimens(fingerprint):
    """By route. A field is swept in the first specimen in which it is read."""
    resumed = {"resume_token": as_text(resume_token(fingerprint))}
    completions, chats, responses, messages = [{"prompt": "hi"}], _chats(), _responses(), _messages()
    formats = [{"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}]
    options = [{"reasoning": {"open": "<a>", "close": "</a>"}}, {"verbosity": "low"}]
    routes = {
        "/v1/completions": _variants(completions, formats, options[:1], resumed, max_tokens=2),
        "/v1/chat/completions": _variants(chats, formats, options, resumed, max_tokens=2),
        "/v1/responses": _variants(responses, [], options, resumed, max_output_tokens=2),
        "/v1/messages": _variants(messages, [], options, resumed, max_tokens=2),
        "/tokenize": [*completions, *chats, chats[0] | options[1]],
        "/detokenize": [{"tokens": [99]}],
    }
    routes |= {"/v1/responses/input_tokens": routes["/v1/responses"]}
    routes |= {"/v1/messages/count_tokens": routes["/v1/messages"]}
    starts = [{"stopping": {"max_tokens": 2}} | start for start in _starts(fingerprint)]
    steered = {"prompt": "hi", "stopping": {"ignore_eos": True}, "steers": [{"add_stop_strings": ["\0"]}]}
    return routes | {"Generate": [*starts, steered], "Complete": starts, "Tokenize": starts}


def _variants(bodies, formats, options, resumed, **budget):
    return [body | budget for body in (*bodies, *(bodies[0] | more for more in (*formats, *options)), resumed)]


def _chats():
    tool = {"type": "function", "function": FUNCTION}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "r"}]
    named = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    return [
        {"messages": [USER]},
        {"messages": [{"role": "user", "content": [TEXT, {"type": "refusal", "refusal": "no"}]}]},
        {"messages": [USER], "tools": [tool], "tool_choice": named},
        {"messages": history, "tools": [tool], "tool_choice": allowed},
    ]


def _responses():
    tool, named = {"type": "function"} | FUNCTION, {"type": "function", "name": "f"}
    parts = [{"type": "input_text", "text": "hi"}, {"type": "refusal", "refusal": "no"}]
    history = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "content": [TEXT], "summary": [TEXT]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
    ]
    return [
        {"input": "hi"},
        {"input": "hi", "tools": [tool], "tool_choice": named},
        {"input": history, "tools": [tool], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [named]}},
        {"input": "hi", "tools": [{"type": "namespace", "name": "n", "tools": [tool]}]},
        {"input": "hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ]


def _messages():
    tool, format = {"name": "f", "input_schema": SCHEMA}, {"type": "json_schema", "schema": SCHEMA}
    traces = [{"type": "thinking", "thinking": "so"}, {"type": "redacted_thinking", "data": "x"}]
    results = [TEXT, {"type": "tool_reference", "tool_name": "f"}]
    history = [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": [*traces, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": results}]},
    ]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}]}
    return [
        {"messages": [USER]},
        {"messages": [USER], "system": [TEXT], "thinking": {"type": "enabled"}, "context_management": edits},
        {"messages": [USER], "tools": [tool], "tool_choice": {"type": "tool", "name": "f"}},
        {"messages": history, "tools": [tool]},
        {"messages": [USER], "output_config": {"format": format}},
        {"messages": [USER], "output_format": format},
    ]


def _starts(fingerprint):
    tools = {"definitions": [{"name": "f"}]}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]}
    history = [USER, call, {"role": "tool", "tool_call_id": "c", "content": "r"}]
    replay = {"fingerprint": fingerprint, "interventions": [{"steer": {"add_stop_strings": ["\0"]}}]}
    return [
        {"prompt": "hi"},
        {"tokens": {"ids": [300]}},
        {"chat": {"messages": [USER]}},
        {"chat": {"messages": [USER]}, "tools": tools},
        {"chat": {"messages": history}, "tools": tools},
        {"prompt": "hi", "reasoning": {"open": "<a>", "close": "</a>"}},
        {"prompt": "hi", "sampling": {"seed": 1}, "replay": replay},
        {"resume_token": resume_token(fingerprint)},
    ]
