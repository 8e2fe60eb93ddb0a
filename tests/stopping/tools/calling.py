"""Scripted models that call tools."""

import json
import re
from dataclasses import replace

from stopping import Generation, Reasoning, Rules, Tool, Tools
from stopping.segments.families import KNOWN_MARKERS
from tests.stopping.playing import drive, ids, model_with, scripted

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "extra": {"type": "object"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        "wind": {"type": ["boolean", "null"]},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = (Tool("wx", json.dumps(WEATHER)), Tool("wx_time", '{"type": "object", "properties": {}}'))
THINK = Reasoning(open="<think>", close="</think>")
HARMONY = Reasoning(open=KNOWN_MARKERS[0][0], close=KNOWN_MARKERS[0][1])
# Tokenizers make these special. Markers such as <tool_call> are ordinary.
SPECIAL = re.compile(r"(<\|[^\s<>¦]*>|<tool_call\|>|\[TOOL_CALLS\]|\[ARGS\]|<eo[st]>)")
WORD = re.compile(rb" ?\w+|</?\w+>|\s+|.", re.DOTALL)


def hermes(name="wx", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def bytewise(data):
    return [bytes([byte]) for byte in data]


class Script:
    """A model that says `text`. `cut` splits the ordinary text into tokens, and a ¦ makes a special marker ordinary."""

    def __init__(self, text, syntax="hermes", cut=WORD.findall, prompt="_", markers=""):
        self.syntax, self.pieces = syntax, self._split(text, cut)
        self._prompt = self._split(prompt, bytewise)
        special = [marker.encode() for marker in SPECIAL.findall(text + prompt + markers)]
        self.model = replace(model_with(self.pieces, special), tool_syntax=syntax)
        self.choose = scripted(self.model, self.pieces)

    def begin(self, resume=None, tools=TOOLS, choice="auto", only=(), parallel=True, enforce=False, **rules):
        tools = Tools(tools, choice=choice, only=only, parallel=parallel, enforce=enforce)
        return Generation(self.model, Rules(tools=tools, **rules), ids(self.model, self._prompt), resume=resume)

    def play(self, events=None, guess=None, **options):
        return drive(self.begin(**options), self.choose, events, guess=guess)

    @staticmethod
    def _split(text, cut):
        pieces = []
        for index, part in enumerate(SPECIAL.split(text)):
            pieces += [part.encode()] if index % 2 else cut(part.replace("¦", "").encode()) if part else []
        return pieces


def play(text, syntax="hermes", cut=WORD.findall, prompt="_", markers="", **options):
    return Script(text, syntax, cut, prompt, markers).play(**options)


def made(played):
    return [(call.name, json.loads(call.arguments)) for call in played.calls]
