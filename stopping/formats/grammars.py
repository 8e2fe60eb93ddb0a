"""Check a grammar: a caller's may describe text and nothing else, and none may overflow llguidance's stack."""

from __future__ import annotations

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from stopping.formats.limits import MAX_RULE_CHAIN, FormatError

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_NO_OPTIONS = re.compile(r"\A\s*%llguidance\s*\{\s*\}")
_NOT_CODE = re.compile(r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/', re.DOTALL)
_DEFINITION = re.compile(r"^[ \t]*[?!]*([\w-]+)[^\n:|(]*:", re.MULTILINE)
_WORD = re.compile(r"[\w-]+|[][()]")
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
    if source.encode(errors="ignore").decode() != source:
        raise FormatError("the grammar has a lone surrogate, which no text can hold: remove it")
    if _GBNF_ROOT.search(source):
        try:
            source = gbnf_to_lark(source)
        except Exception as error:  # The converter has no error type of its own.
            raise FormatError(f"not valid GBNF: {str(error)[:200]}") from None
    source = _NO_OPTIONS.sub("", source)
    code = _NOT_CODE.sub(" ", source)
    for pattern, reason in _FORBIDDEN.items():
        if re.search(pattern, code):
            raise FormatError(f"the grammar {reason}")
    return source


def check_depth(lark: str) -> None:
    """Follow the references as llguidance will, where running out of stack would end the process."""
    # No chain has more rules than there are lines, or more groups than there are brackets.
    if lark.count("\n") + 1 + (lark.count("(") + lark.count("[")) / 2 <= MAX_RULE_CHAIN:
        return
    _, *pieces = _DEFINITION.split(_NOT_CODE.sub(" ", lark))
    references = {name: _references(body) for name, body in zip(pieces[::2], pieces[1::2], strict=True)}
    # Zero for a rule that is still being followed, since a reference back to it goes no deeper.
    depths: dict[str, float] = {}
    todo = [(name, False) for name in [*references, "start"]]
    while todo:
        name, followed = todo.pop()
        if followed:
            depths[name] = 1 + max((depths.get(n, 0) + groups / 2 for n, groups in references[name]), default=0)
            if depths[name] > MAX_RULE_CHAIN:
                raise FormatError(f"over {MAX_RULE_CHAIN} rules in a chain: split or flatten it")
        elif name in references and name not in depths:
            depths[name] = 0
            todo += [(name, True), *((inner, False) for inner, _ in reversed(references[name]))]


def _references(body: str) -> list[tuple[str, int]]:
    """Each name, with the number of groups around it."""
    found, groups = [], 0
    for word in _WORD.findall(body):
        if word in "([)]":
            groups += 1 if word in "([" else -1
        else:
            found.append((word, groups))
    return found
