"""Each field's own limit, with a function that makes a costly value of a given size.

A new field that can be long needs an entry here. A `Limit`'s first argument is a regex that picks its fields.
"""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from bench.sweep.models import CONTEXT
from bench.sweep.sending import Encoded
from bench.sweep.specimens import as_text, resume_token
from service.calls.chats import MAX_CHAT_CALLS
from service.calls.counting import MAX_COUNTED_BYTES
from service.calls.inputs import MAX_CHAT_MESSAGES
from service.calls.lengths import MAX_CHARACTERS, MAX_CHAT_VALUES
from service.calls.validation import MAX_MESSAGE_BYTES, MAX_SALT_LENGTH, MAX_STEERS
from service.http.frames import MOST_HEADER_BYTES
from service.http.openai.inputs import MAX_PROMPTS
from service.http.openai.tokens import MAX_DETOKENIZED
from service.http.responses.echoes import MAX_ECHOED_CHARACTERS
from service.http.server import MOST_HEADERS
from service.json_text import MAX_PARTS, MAX_VALUES
from service.model.sampling import MAX_BIASED_TOKENS
from stopping import checks
from stopping.formats.limits import MAX_PATTERN_CHARACTERS, MAX_SOURCE_CHARACTERS
from stopping.regex import limits as patterns
from stopping.tools import definitions as tools

# Responses reads these two only to refuse them.
_TAKEN = r"(?!/v1/responses\S* (prompt|messages)$)"
GENERATING = _TAKEN + "(/v1/(completions|chat/completions|responses|messages)|Generate|Complete) "
COUNTING = "(/tokenize|.*_tokens|Tokenize) "
HTTP, GRPC, EVERY = r"/\S+ ", r"[A-Z]\w+ ", _TAKEN + r"\S+ "
# Room for a specimen, and for what a template writes around it.
BYTES, TOKENS = MAX_MESSAGE_BYTES - 2048, CONTEXT - 1000
# The CPU allowances for tokenizing one token, and for writing one log probability as JSON.
TOKENIZING, A_SCORE = 4e-6, 1e-6
_SHOWN = r"(prompt|input|instructions|system|(chat\.)?messages\[\]\.content)"
_DESCRIPTION = r"tools(\[\](\.function)?|\.definitions\[\])\.description"
_TOOLS = r"tools(\.definitions)?"
_STOPS = r"(stop|stop_sequences|stopping\.stop_strings)"
_SCHEMA = r"(response_format\.json_schema|text\.format|output_config\.format)\.schema"
_PARAMETERS = r"tools\[\](\.function)?\.(parameters|input_schema)"


@dataclass(frozen=True)
class Limit:
    # A pattern for "ROUTE FIELD".
    where: str
    shape: str
    most: int
    # Takes a size and the field's value in its specimen, and returns the value to send.
    make: Callable
    # The factor by which to exceed `most`, for a `most` that is below the true limit.
    past: float = 1
    # Other fields to set. A value may be a function of the size.
    also: dict = field(default_factory=dict)
    # Whether another limit may refuse it first.
    may_be_refused: bool = False
    # The text that the refusal must contain, if that is not the field's name.
    blames: str = ""
    model: str = "text"
    # Extra CPU seconds allowed for each unit of size, where the request asks for linear work such as tokenizing.
    allowance: float = 0


def wide(size, _=None):
    """One character beyond 16 bits makes Python keep four bytes for each of the others."""
    return "😀" + "a" * (size - 4)


def wide_json(size, _=None):
    return Encoded('"😀'.encode() + b"a" * (size - 4) + b'"')


@cache
def words(count, length=13):
    rng = random.Random(count)
    return ["".join(rng.choices(string.ascii_letters, k=length)) for _ in range(count)]


@cache
def prose(tokens):
    """Each word is one token, and a digit has no neighbour to merge with."""
    return "".join(random.Random(tokens).choices([" the", " of", " and", " house", " water", "7", " light"], k=tokens))


def schema(characters, _=None):
    names = words(characters // 47)
    return {"type": "object", "properties": {name: {"enum": [name[:7], 1, True]} for name in names}}


def repeated(size, items):
    return (items * size)[:size]


def renamed(size, tools):
    text = json.dumps(tools[0])
    return [json.loads(text.replace('"f"', f'"f{index or ""}"')) for index in range(size)]


def turns(size, _):
    return [{"role": ("assistant", "user")[(size - index) % 2], "content": "hi"} for index in range(size)]


def ids(size, _=None):
    return [60 + index * 7 % 40 for index in range(size)]


def limits(fingerprint):
    def token(**parts):
        return partial(_token, fingerprint, **parts)

    return [*_bodies(), *_inputs(), *_rules(), *_tools(), *_replies(), *_going_on(token)]


def _token(fingerprint, size, given, part, make=int):
    token = resume_token(fingerprint, **{part: make(size)})
    return token if isinstance(given, bytes) else as_text(token)


def _bodies():
    ignored = partial(Limit, "/v1/(completions|messages) metadata", blames="body", past=1.01)
    header = partial(Limit, blames="431")
    return [
        Limit(HTTP + "model", "bytes", BYTES, wide_json, 1.01, may_be_refused=True, blames="body"),
        Limit(GRPC + "cache_salt", "bytes", BYTES, wide, 1.01, may_be_refused=True, blames="larger than max"),
        ignored("lists", MAX_PARTS - 100, lambda size, _: [[]] * size),
        ignored("objects", MAX_PARTS - 100, lambda size, _: [{}] * size),
        ignored("strings", MAX_PARTS - 100, lambda size, _: ["😀" * 7] * size),
        ignored("integers", MAX_VALUES - 100, lambda size, _: [99999] * size),
        ignored("fractions", MAX_VALUES - 100, lambda size, _: [0.125] * size),
        ignored("nulls", MAX_VALUES - 100, lambda size, _: [None] * size),
        ignored("long numbers", BYTES // 4001, lambda size, _: [10**3999] * size),
        ignored("escapes", BYTES // 2, lambda size, _: '"' * size),
        header(HTTP + "headers", "count", MOST_HEADERS - 8, lambda size, _: dict.fromkeys(words(size), "v"), 1.1),
        header(HTTP + "headers", "bytes", MOST_HEADER_BYTES - 512, lambda size, _: {"traceparent": "v" * size}, 1.1),
        Limit(GRPC + "headers", "bytes", 7000, lambda size, _: {"traceparent": "v" * size}, 3, blames="metadata"),
    ]


def _inputs():
    # With no budget the engine never sees the prompt.
    unread = {"BUDGET": 0}
    counted, lax = MAX_COUNTED_BYTES - 2048, partial(Limit, may_be_refused=True)
    messages = r"((chat\.)?messages|input)"
    kwargs, arguments = r"(chat_template_kwargs|chat\.template_kwargs)", r".*\.(arguments|content\[\]\.input)"
    return [
        Limit(GENERATING + _SHOWN, "prose", TOKENS, lambda size, _: prose(size), 1.02, unread, blames="context"),
        lax(
            GENERATING + _SHOWN,
            "dashes",
            MAX_CHARACTERS - 2048,
            lambda size, _: ("-" * 63 + " ") * (size // 64),
            1.01,
            unread,
            blames="shorten",
        ),
        lax(GENERATING + "prompt", "one word", MAX_CHARACTERS, lambda size, _: "-" * size, 1, unread),
        Limit(
            r"/tokenize prompt|Tokenize prompt|/v1/messages/count_tokens messages\[\]\.content|.*/input_tokens input",
            "digits",
            counted,
            lambda size, _: "7" * size,
            1.01,
            blames="counting",
            allowance=TOKENIZING,
        ),
        Limit(GENERATING + r"tokens\.ids|/v1/completions prompt", "ids", CONTEXT - 1, ids, also=unread),
        Limit(r"Tokenize tokens\.ids", "ids", counted, lambda size, _: [9] * size, 1.01),
        Limit(
            "/v1/completions prompt",
            "prompts",
            MAX_PROMPTS,
            lambda size, _: [[300 + at, *ids(8000)] for at in range(size)],
            also=unread,
        ),
        Limit(
            "/v1/completions prompt",
            "prompts of text",
            MAX_PROMPTS,
            lambda size, _: [prose(8000)] * size,
            also=unread,
            allowance=8000 * TOKENIZING,
        ),
        Limit(EVERY + messages, "turns", MAX_CHAT_MESSAGES, turns, also=unread),
        lax(EVERY + r".*\.tool_calls", "calls", MAX_CHAT_CALLS, _calls, also=unread, blames="tool calls"),
        lax(EVERY + kwargs, "values", MAX_CHAT_VALUES - 10, _values, 1.01, unread, blames="values"),
        lax(GENERATING + arguments, "values", MAX_CHAT_VALUES - 10, _values, 1.01, unread, blames="values"),
        Limit("/detokenize tokens", "ids", MAX_DETOKENIZED, ids),
        Limit(
            "/tokenize prompt",
            "spelled",
            counted,
            lambda size, _: "7" * size,
            1.01,
            {"return_token_strs": True},
            allowance=TOKENIZING,
        ),
    ]


def _calls(size, calls):
    return [calls[0] | {"id": f"c{index or ''}"} for index in range(size)]


def _values(size, given):
    value = {"a": [[]] * size}
    return json.dumps(value) if isinstance(given, str) else value


def _rules():
    def rule(where, *rest, **named):
        return Limit(GENERATING + where, *rest, **named)

    characters, source = checks.MAX_STOP_CHARACTERS, MAX_SOURCE_CHARACTERS
    return [
        rule(_STOPS, "count", checks.MAX_STOP_STRINGS, lambda size, _: words(size)),
        rule(_STOPS, "characters", characters // 4096, lambda size, _: words(size, 4096)),
        rule(
            r"(stopping\.)?stop_token_ids",
            "count",
            checks.MAX_STOP_TOKENS,
            lambda size, _: list(range(300, 300 + size)),
        ),
        rule(
            r"(stopping\.)?stop_patterns",
            "count",
            patterns.MAX_PATTERNS,
            lambda size, _: [rf"{word}\pL{{20}}" for word in words(size)],
        ),
        rule(r"(stopping\.)?stop_patterns", "length", patterns.MAX_LENGTH, lambda size, _: words(1, size)),
        rule(r"(sampling\.)?logit_bias", "count", MAX_BIASED_TOKENS, lambda size, _: dict.fromkeys(range(size), 1)),
        rule("cache_salt", "length", MAX_SALT_LENGTH, lambda size, _: "s" * size),
        rule(r"reasoning\.(open|close)", "length", checks.MAX_MARKER_LENGTH, lambda size, _: words(1, size)[0]),
        rule(_SCHEMA, "properties", source, schema, 1.1, may_be_refused=True, blames="format"),
        Limit(
            r"(Complete|/v1/completions) (format\.json_schema|guided_json|structured_outputs\.json)",
            "properties",
            source,
            lambda size, _: json.dumps(schema(size)),
            1.1,
            may_be_refused=True,
        ),
        rule(
            r"(format\.|guided_|structured_outputs\.)regex",
            "words",
            MAX_PATTERN_CHARACTERS // 14,
            lambda size, _: "|".join(words(size)),
            also={"BUDGET": 13},
        ),
        rule(
            r"(format\.|guided_|structured_outputs\.)grammar",
            "words",
            source // 18 - 1,
            lambda size, _: "start: A\nA: " + " | ".join(map(json.dumps, words(size))),
            1.01,
        ),
        rule(r"(guided_|structured_outputs\.)choice", "words", source // 18 - 1, lambda size, _: words(size), 1.01),
        Limit(
            "/v1/responses (safety_identifier|prompt_cache_key)",
            "length",
            MAX_ECHOED_CHARACTERS - 1,
            lambda size, _: "s" * size,
            also={"stream": True},
        ),
    ]


def _tools():
    lax, unread = partial(Limit, may_be_refused=True), {"BUDGET": 0}
    characters, grpc_tools = tools.MAX_TOOL_CHARACTERS - 2048, r"(Generate|Complete) tools\."
    # With a raw prompt, tools are not rendered into it, so the context does not limit them.
    unshown = {"chat": None, "prompt": "hi"}

    def strict(size, _):
        return [{"name": f"f{at}", "parameters": json.dumps(schema(1900)), "strict": True} for at in range(size)]

    return [
        Limit(EVERY + _TOOLS, "count", tools.MAX_TOOLS, renamed, blames="tools"),
        lax(
            EVERY + _DESCRIPTION,
            "characters",
            characters,
            lambda size, _: ("-" * 63 + " ") * (size // 64),
            1.01,
            unread,
            blames="limit",
        ),
        lax(GENERATING + _PARAMETERS, "properties", MAX_SOURCE_CHARACTERS, schema, 1.1, blames="tools"),
        lax(grpc_tools + "definitions", "strict", tools.MAX_TOOLS, strict, also=unshown),
        lax(
            grpc_tools + r"definitions\[\]\.parameters",
            "properties",
            MAX_SOURCE_CHARACTERS,
            lambda size, _: json.dumps(schema(size)),
            1.1,
            unshown,
        ),
        Limit(grpc_tools + "only", "count", tools.MAX_TOOLS, lambda size, _: ["f"] * size),
        Limit(grpc_tools + "id_seed", "length", tools.MAX_ID_SEED_LENGTH, lambda size, _: "s" * size),
        Limit(grpc_tools + r"definitions\[\]\.name", "length", tools.MAX_NAME_LENGTH, lambda size, _: "f" * size),
        Limit(GENERATING + r"tool_choice(\.allowed_tools)?\.tools", "count", tools.MAX_TOOLS, repeated),
    ]


def _replies():
    """Fixed-size fields that multiply a reply."""
    scored = partial(Limit, most=CONTEXT - 1, make=ids, model="chain", blames="context")
    echo = {"echo": True, "logprobs": 20}
    return [
        scored("/v1/completions prompt", "scored", also=echo, allowance=22 * A_SCORE),
        scored("/v1/completions prompt", "scored stream", also=echo | {"stream": True}, allowance=22 * A_SCORE),
        scored(r"(Generate|Complete) tokens\.ids", "scored", also={"logprobs": {"top": 20, "prompt": True}}),
        Limit(
            GENERATING + r"tokens\.ids|/v1/completions prompt",
            "resumable",
            CONTEXT - 1,
            ids,
            also={"resumable": True, "BUDGET": 0},
        ),
    ]


def _going_on(token):
    def steers(size, _):
        return [{"add_stop_strings": [word]} for word in words(size)]

    calls, stops = "(Generate|Complete) ", {"stopping.stop_strings": words(9000, 12)}
    replayed = {"BUDGET": lambda size: size, "stopping.ignore_eos": True}
    return [
        Limit(GENERATING + "resume_token", "prompt", CONTEXT - 2, token(part="prompt"), 1.01, {"BUDGET": 0}),
        Limit(
            calls + "resume_token", "output", CONTEXT - 2, token(part="output"), 1.01, {"BUDGET": 0}, blames="context"
        ),
        Limit(calls + "resume_token", "stops", checks.MAX_STOP_STRINGS, token(part="stops", make=words), blames="stop"),
        Limit(calls + r"replay\.token_ids", "count", CONTEXT - 1, ids, 1.01, replayed),
        Limit(
            calls + r"replay\.interventions",
            "steers",
            MAX_STEERS,
            lambda *given: [{"steer": steer} for steer in steers(*given)],
            also=stops,
        ),
        Limit(
            calls + r"replay\.interventions",
            "times",
            CONTEXT + MAX_STEERS,
            lambda size, _: [{"tokens_in_time": 99}] * size,
            also={"stopping.land_on_time": True},
        ),
        Limit("Generate steers", "count", MAX_STEERS - 1, steers, 1.01, stops),
        Limit(r"Generate steers\[\]\.add_stop_strings", "count", checks.MAX_STOP_STRINGS, lambda size, _: words(size)),
    ]
