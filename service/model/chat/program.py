"""Runs a chat template's Jinja in a sandbox, with the globals and filters that transformers provides."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.compiler
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.utils
from jinja2.sandbox import ImmutableSandboxedEnvironment

from service.errors import CannotStart
from service.model.chat.allowance import check_size, check_time, timed

Message = dict[str, Any]
Variables = Mapping[str, Any]

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
INSTRUCTING = ("system", "developer")
_LONGEST_REPETITION = 1 << 24
_DICT_ATTRIBUTES = frozenset(dir(dict))
# A template is a program, and can fail as any other does.
_FAULTS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


class Arguments(dict[str, Any]):
    """A call's arguments. `tojson` gives their own text, so that a prompt repeats what the model wrote."""

    def __init__(self, values: Mapping[str, Any], text: str) -> None:
        super().__init__(values)
        self.json_text = text


class Call(NamedTuple):
    id: str
    name: str
    arguments: Arguments


class Turn(NamedTuple):
    role: str
    content: str
    name: str = ""
    calls: tuple[Call, ...] = ()
    # In a tool's turn: the call whose result it is.
    call_id: str = ""
    reasoning: str = ""


class TemplateFault(Exception):
    """The template failed. `complaint` is its own error message, or None if it crashed with a Python error."""

    def __init__(self, complaint: str | None) -> None:
        super().__init__(complaint)
        self.complaint = complaint

    def explain(self, given: str) -> str:
        if self.complaint is None:
            return f"the model's chat template cannot render {given}"
        # It may quote a whole message.
        return f"the model's chat template refuses {given}: {self.complaint[:400]}"


class Program:
    def __init__(self, source: str, defaults: Variables) -> None:
        """`defaults` are the named tokens, and any other variable that the template cannot do without."""
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        # The optimizer would turn a list into a constant before `_Compiler` saw it.
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        environment.globals["namespace"] = _Namespace
        try:
            tree = _with_timed_loops(environment.parse(source))
            tree.set_environment(environment)
            self._template = environment.from_string(tree, {"tools": None, "documents": None, **defaults})
            named = jinja2.meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise CannotStart(f"the chat template is broken at line {error.lineno}: {error.message}") from None
        self.source = source
        # The variables that the template reads. Only rendering can show whether one of them has an effect.
        self.variables = frozenset(named)
        self.builtins = frozenset({*environment.globals, *NAMED_TOKENS, *defaults})

    def run(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """Render. Raises `TemplateFault`, or `TooCostly` past the limits of `allowance`."""
        check_time()
        pieces, size = [], 0
        try:
            for piece in self._template.generate(variables, messages=messages):
                check_size(size := size + len(piece))
                pieces.append(piece)
            return "".join(pieces)
        except _FAULTS as error:
            raise TemplateFault(str(error) if isinstance(error, jinja2.TemplateError) else None) from None


def _with_timed_loops(tree: jinja2.nodes.Template) -> jinja2.nodes.Template:
    for loop in list(tree.find_all(jinja2.nodes.For)):
        timer = jinja2.nodes.EnvironmentAttribute("timed")
        loop.iter = jinja2.nodes.Call(timer, [loop.iter], [], None, None, lineno=loop.lineno)
    return tree


class _Timed:
    """Wraps a loop's items to check the CPU time. It has a length, or `loop.length` would consume them all first."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return timed(self._items)

    def __len__(self) -> int:
        return len(self._items)


class _Namespace(jinja2.utils.Namespace):
    """A namespace that checks its strings' size, since some templates build the whole prompt in one."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            check_size(len(value))
        super().__setitem__(name, value)


_PLAIN_STATE = (_Namespace, jinja2.runtime.LoopContext)


class _OwnList(list[Any]):
    """A list that the template made, and so may change. Kimi's templates keep a queue of calls in one."""


class _Compiler(jinja2.compiler.CodeGenerator):
    def visit_List(self, node: jinja2.nodes.List, frame: jinja2.compiler.Frame) -> None:
        self.write("environment.own_list(")
        super().visit_List(node, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with faster attribute access, and a limit on `*`, whose count may be a caller's number."""

    intercepted_binops = frozenset({"*"})
    code_generator_class = _Compiler
    own_list = _OwnList
    timed = _Timed

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most of a template's time goes here, where Jinja would first fail to find an attribute of that name.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) in _PLAIN_STATE and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            # What is callable may be a string's `format`, which the sandbox replaces.
            if value is not None and not callable(value):
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja would come to the same answer, after comparing the type with a dozen others.
        if type(obj) in (str, *_PLAIN_STATE):
            return not attr.startswith("_")
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > _LONGEST_REPETITION:
                raise OverflowError
        return super().call_binop(context, operator, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    if isinstance(value, Arguments) and not (ensure_ascii or options):
        return value.json_text
    return json.dumps(list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options)
