"""Check a caller's Lark or GBNF grammar: it may describe text, and nothing else."""

from __future__ import annotations

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from stopping.formats.limits import Refused

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_NO_OPTIONS = re.compile(r"\A\s*%llguidance\s*\{\s*\}")
_NOT_CODE = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/', re.DOTALL)
_FORBIDDEN = {
    r"<": "names a token, but a grammar describes text: write the text in quotes",
    r"%json": "has %json: send the schema as format.json_schema",
    r"%llguidance": "sets %llguidance options: remove them",
    r"%import(?!\s+common\b)": "imports from outside `common`, and nothing is fetched: copy the rules in",
    r"%lark|@": "refers to another grammar: copy its rules in",
    r"\b(stop|max_tokens|temperature)\s*=": "sets stop, max_tokens or temperature on a rule: remove the option",
}


def read_grammar(source: str) -> str:
    """The grammar in Lark syntax."""
    source = source.removeprefix("\ufeff")
    if _GBNF_ROOT.search(source):
        try:
            source = gbnf_to_lark(source)
        except Exception as error:  # The converter has no error type of its own.
            raise Refused(f"not valid GBNF: {str(error)[:200]}") from None
    source = _NO_OPTIONS.sub("", source)
    code = _NOT_CODE.sub(" ", source)
    for pattern, reason in _FORBIDDEN.items():
        if re.search(pattern, code):
            raise Refused(f"the grammar {reason}")
    return source
