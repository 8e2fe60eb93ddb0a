"""Validate a request's rules: raise `InvalidRequest` for invalid ones, and collect warnings for risky ones.

A `field` argument is a field's path, or a `Phrase` that contains one: see `stopping.errors.invalid`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stopping.errors import Field, Phrase, excerpt, invalid
from stopping.output import Output
from stopping.regex import Patterns, PatternScanner
from stopping.request import Compiled, EosRamp, Model, Reasoning, Repetition, Rules
from stopping.values import are_ints, check_count, check_number, check_switch, check_texts, check_type

MAX_STOP_STRINGS = 10_000
MAX_STOP_LENGTH = 4096
MAX_STOP_CHARACTERS = 131_072
MAX_STOP_TOKENS = 4096
MAX_MARKER_LENGTH = 256
MAX_PERIOD = 1024
MAX_BIAS = 1e9
MAX_RISKY_STOP_WARNINGS = 8

# A stop that occurs in this sample would cut most answers short, so it gets a warning.
ORDINARY_PROSE = (
    "The quick answer is that it was not for you, and I know we have to be with them on this; they are all in a lazy "
    "job of theirs, or at an extra one. It is as if he can, but she will do so. "
)


def check_tokens(field: str, tokens: Sequence[int], model: Model) -> None:
    size = len(model.vocabulary)
    if tokens and not (min(tokens) >= 0 and max(tokens) < size):
        index = next(index for index, token in enumerate(tokens) if not 0 <= token < size)
        item = Phrase(field, f"[{index}]") if isinstance(field, Phrase) else f"{field}[{index}]"
        raise invalid(item, f" is {tokens[index]} but the model's tokens are 0 to {size - 1}")


def check_room(field: str, length: int, model: Model) -> None:
    """Refuse a prompt of `length` tokens that is empty, or leaves no room in the context."""
    sizes = f" has {length} tokens and the model's context is {model.context}"
    if not length:
        raise invalid(field, f"{sizes}: give at least one")
    if length >= model.context:
        raise invalid(field, f"{sizes}: shorten it to leave room for an answer", code="context_length_exceeded")


def check_stop_strings(field: str, added: Sequence[str], rules: Rules, present: int = 0, characters: int = 0) -> None:
    """Check the `added` stop strings. `present` and `characters` count those that the generation already has."""
    if added and rules.format:
        raise invalid(field, " cannot be combined with a format, which a stop would cut open: drop one")
    if (count := len(added) + present) > MAX_STOP_STRINGS:
        raise invalid(field, f" makes {count} stop strings but the limit is {MAX_STOP_STRINGS}")
    lengths = list(map(len, added))
    are_in_range = min(lengths, default=1) > 0 and max(lengths, default=1) <= MAX_STOP_LENGTH
    for index, string in enumerate(() if are_in_range else added):
        if not string:
            raise invalid(f"{field}[{index}]", " is empty, and would match at once: remove it")
        if len(string) > MAX_STOP_LENGTH:
            raise invalid(f"{field}[{index}]", f" has {len(string)} characters but the limit is {MAX_STOP_LENGTH}")
    if (total := sum(lengths) + characters) > MAX_STOP_CHARACTERS:
        raise invalid(field, f" makes {total} characters of stop strings but the limit is {MAX_STOP_CHARACTERS}")


def check_rules(rules: Rules, model: Model, resumed: bool) -> None:
    if (count := len(rules.stop_token_ids)) > MAX_STOP_TOKENS:
        raise invalid("stopping.stop_token_ids", f" has {count} tokens but the limit is {MAX_STOP_TOKENS}")
    _check_values(rules)
    if rules.max_tokens is not None and rules.min_tokens > rules.max_tokens and not resumed:
        raise invalid(
            "stopping.min_tokens",
            f" is {rules.min_tokens} but ",
            Field("stopping.max_tokens"),
            f" is {rules.max_tokens}: lower the first or raise the second",
        )
    check_stop_strings("stopping.stop_strings", rules.stop_strings, rules)
    check_tokens("stopping.stop_token_ids", rules.stop_token_ids, model)
    check_range("stopping.eos_bias", rules.eos_bias, -MAX_BIAS, MAX_BIAS)
    if ramp := rules.eos_ramp:
        check_range("stopping.eos_ramp.bias", ramp.bias, 0, MAX_BIAS, above=True)
        check_range("stopping.eos_ramp.target_tokens", ramp.target_tokens, ramp.start_tokens, 2**32, above=True)
    if rules.repetition:
        check_range("stopping.repetition.max_period", rules.repetition.max_period, 1, MAX_PERIOD)
        check_range("stopping.repetition.repeats", rules.repetition.repeats, 2, 2**32)
    if rules.reasoning:
        for name, marker in (("open", rules.reasoning.open), ("close", rules.reasoning.close)):
            if not marker.strip() or len(marker) > MAX_MARKER_LENGTH:
                raise invalid(
                    f"reasoning.{name}",
                    f" is {excerpt(marker)}: give a marker of at most {MAX_MARKER_LENGTH} characters "
                    "that is more than white space",
                )
    if rules.format:
        shown_stop = rules.include_stop and not model.vocabulary.special.issuperset(rules.stop_token_ids)
        clashes = {"stop_patterns": rules.stop_patterns, "land_within": rules.land_within, "include_stop": shown_stop}
        for name, given in clashes.items():
            if given:
                raise invalid(f"stopping.{name}", " cannot be combined with a format, which it would break: drop one")


def _check_values(rules: Rules) -> None:
    """Check each value's type, so that the later checks of ranges and conflicts can compare values."""
    counts: dict[str, object] = {"stopping.min_tokens": rules.min_tokens}
    if not are_ints(rules.stop_token_ids) or min(rules.stop_token_ids, default=0) < 0:
        counts |= {f"stopping.stop_token_ids[{index}]": token for index, token in enumerate(rules.stop_token_ids)}
    optional_counts = {"stopping.max_tokens": rules.max_tokens, "stopping.land_within": rules.land_within}
    check_number("stopping.eos_bias", rules.eos_bias)
    check_texts("stopping.stop_strings", rules.stop_strings)
    check_texts("stopping.stop_patterns", rules.stop_patterns)
    check_switch("resumable", rules.resumable)
    for name in ("include_stop", "ignore_eos", "land_on_time"):
        check_switch(f"stopping.{name}", getattr(rules, name))
    if rules.format:
        check_switch("format.no_landing", rules.format.no_landing)
    if (ramp := rules.eos_ramp) is not None:
        check_type("stopping.eos_ramp", ramp, EosRamp)
        check_number("stopping.eos_ramp.bias", ramp.bias)
        counts |= {f"stopping.eos_ramp.{name}": getattr(ramp, name) for name in ("start_tokens", "target_tokens")}
    if (loop := rules.repetition) is not None:
        check_type("stopping.repetition", loop, Repetition)
        counts |= {f"stopping.repetition.{name}": getattr(loop, name) for name in ("max_period", "repeats")}
    if (reasoning := rules.reasoning) is not None:
        check_type("reasoning", reasoning, Reasoning)
        check_type("reasoning.open", reasoning.open, str)
        check_type("reasoning.close", reasoning.close, str)
        check_switch("reasoning.already_open", reasoning.already_open)
        optional_counts |= {f"reasoning.{name}": getattr(reasoning, name) for name in ("max_tokens", "answer_reserve")}
    counts |= {field: value for field, value in optional_counts.items() if value is not None}
    for field, value in counts.items():
        check_count(field, value)


def check_range(field: str, value: float, least: float, most: float, above: bool = False) -> None:
    """Refuse a value outside `least` to `most`, or NaN. With `above`, `least` itself is refused too."""
    if not (least < value <= most if above else least <= value <= most):
        bounds = f"above {least:.10g} and at most {most:.10g}" if above else f"from {least:.10g} to {most:.10g}"
        raise invalid(field, f" is {value:.7g} but must be {bounds}")


def find_warnings(rules: Rules, model: Model, output: Output, compiled: Compiled) -> tuple[str, ...]:
    warnings = _risky_stops(rules, model, compiled.patterns)
    if format := compiled.format:
        warnings += [Phrase(Field(f"format.{format.format.kind}"), ": ", warning) for warning in format.warnings]
    for name, asked in (("max_tokens", rules.max_tokens), ("min_tokens", rules.min_tokens - output.earlier)):
        if asked is not None and asked > output.token_limit and output.token_limit != rules.max_tokens:
            cause = "the context has room for" if output.token_limit == output.room else "the server's cap is"
            warnings.append(Phrase(Field(f"stopping.{name}"), f" is {asked} but {cause} {output.token_limit} tokens"))
    if rules.resumable:
        landings = {
            Field("stopping.land_within"): rules.land_within,
            Field("reasoning.answer_reserve"): rules.reasoning and rules.reasoning.answer_reserve,
            "the format's landing": rules.format and not rules.format.no_landing,
        }
        warnings += [Phrase(Field("resumable"), " switches off ", name) for name, given in landings.items() if given]
    elif rules.format and rules.format.kind == "grammar" and not rules.format.no_landing:
        warnings.append("a grammar has no closing plan, so a limit may leave the output unclosed")
    if rules.land_on_time and (obstacle := obstacle_to_landing(rules)):
        warnings.append(Phrase(obstacle, " switches off ", Field("stopping.land_on_time")))
    return tuple(warnings)


def obstacle_to_landing(rules: Rules) -> Field | None:
    """The field that switches landing off, if the rules have one."""
    if rules.resumable:
        return Field("resumable")
    if rules.format and rules.format.no_landing:
        return Field("format.no_landing")
    return Field("format.grammar") if rules.format and rules.format.kind == "grammar" else None


def _risky_stops(rules: Rules, model: Model, patterns: Patterns | None) -> list[str]:
    texts = filter(None, map(model.vocabulary.texts.__getitem__, map(int, rules.stop_token_ids)))
    risky = [f"the stop string {shown}" for shown in _in_prose(rules.stop_strings)]
    risky += [f"the stop token {shown}" for shown in _in_prose(texts)]
    if patterns and (span := PatternScanner(patterns).feed(ORDINARY_PROSE, True)):
        risky.append(f"a stop pattern matches {excerpt(ORDINARY_PROSE[span[0] : span[1]])}, which")
    cause = "is common in ordinary prose and may end the answer early"
    return [f"{stop} {cause}" for stop in risky[:MAX_RISKY_STOP_WARNINGS]]


def _in_prose(stops: Iterable[str]) -> list[str]:
    """Distinct excerpts of the first few stops that occur in `ORDINARY_PROSE`."""
    found: dict[str, None] = {}
    for stop in dict.fromkeys(filter(ORDINARY_PROSE.__contains__, stops)):
        found[excerpt(stop)] = None
        if len(found) == MAX_RISKY_STOP_WARNINGS:
            break
    return list(found)
