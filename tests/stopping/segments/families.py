"""Scripted models of each way to lay out a trace and an answer."""

from __future__ import annotations

import re
from dataclasses import dataclass

from stopping import Generation, Model, Reasoning, Rules
from stopping.segments.families import FAMILIES
from tests.stopping.playing import drive, ids, model_with, scripted

_MARKUP = r"<\|[^\s<>]+>|<channel\|>|<eos>"


def pieces(text: str) -> list[bytes]:
    """Markup and words are one token each, with the space before a word. A ¦ joins two tokens."""
    found = re.findall(rf"(?:{_MARKUP}| ?\w+|\n+|.)(?:¦(?:{_MARKUP}| ?\w+|\n+|.))*", text)
    return [piece.replace("¦", "").encode() for piece in found]


@dataclass(frozen=True)
class Kind:
    open: str
    prompt: str
    # What it writes around the trace T and the answer A.
    says: str
    ends: str = ""

    @property
    def close(self) -> str:
        return next(f.close for f in FAMILIES if f.open == self.open and f.close in self.says)

    def saying(self, trace: str, answer: str) -> str:
        return self.says.replace("{T}", trace).replace("{A}", answer)

    def model(self, script: list[bytes], special: bool = True) -> Model:
        family = next(f for f in FAMILIES if (f.open, f.close) == (self.open, self.close))
        own = pieces("".join([self.prompt, self.open, self.says, *(h.start + h.end for h in family.headers)]))
        markup = [piece for piece in (*own, *script) if re.fullmatch(_MARKUP.encode(), piece)]
        model = model_with([*own, *script], [*(markup if special else ()), *pieces(self.ends)])
        return Model(model.vocabulary, model.end_tokens | set(ids(model, pieces(self.ends))), model.context)

    def begin(self, model: Model, budget=None, reserve=0, resume=None, **rules) -> Generation:
        reasoning = Reasoning(open=self.open, close=self.close, max_tokens=budget, answer_reserve=reserve)
        return Generation(model, Rules(reasoning=reasoning, **rules), ids(model, pieces(self.prompt)), resume=resume)

    def play(self, said: str | list[bytes], special=True, events=None, **rules):
        script = pieces(said) if isinstance(said, str) else said
        model = self.model(script, special)
        return drive(self.begin(model, **rules), scripted(model, script), events)


ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
GPT_OSS = Kind(ANALYSIS, "<|end|><|start|>assistant", f"{ANALYSIS}{{T}}{NEXT}{FINAL}{{A}}<|return|>", "<|return|>")
GEMMA = Kind("<|channel>thought\n", "model\n", "<|channel>thought\n{T}<channel|>{A}")
SOLAR = Kind("<|think|>", "<|begin|>assistant", "<|think|>{T}<|end|><|begin|>assistant<|content|>{A}<|end|>", "<|end|>")
GRANITE = Kind("<think>", "_", "<think>{T}</think><response>{A}</response>")
KINDS = {
    "gpt-oss": GPT_OSS,
    "gemma": GEMMA,
    "solar": SOLAR,
    "granite": GRANITE,
    "muse": Kind(
        " to=self<|message|>",
        "<|start|>assistant",
        " to=self<|message|>{T}<|eom|><|start|>assistant to=user<|message|>{A}",
        "<|eom|>",
    ),
    "kimi": Kind(
        "<|open|>think<|sep|>",
        "<|open|>think<|sep|>",
        "{T}<|close|>think<|sep|><|open|>response<|sep|>{A}<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "cohere": Kind(
        "<|START_THINKING|>", "_", "<|START_THINKING|>{T}<|END_THINKING|><|START_RESPONSE|>{A}<|END_RESPONSE|>"
    ),
    "apriel": Kind(
        "Here are my reasoning steps:\n",
        "_",
        "Here are my reasoning steps:\n{T}[BEGIN FINAL RESPONSE]{A}[END FINAL RESPONSE]",
    ),
    "qwen": Kind("<think>", "\n", "<think>{T}</think>{A}"),
}
KINDS["kimi, whose <|close|> is an end token"] = Kind(*[*vars(KINDS["kimi"]).values()][:3], "<|close|>")
