"""`Generation`: the state of one output, which takes tokens and returns safe text and a finish reason.

After each token the checks run in this order, and the first that holds is the reason: end token, stop token, format,
stop string or pattern, last tool call, sentence landing, repetition, budget, context. Stops come before the budget
because a delimiter on the last allowed token is a whole answer. There is no clock here, so the caller checks time
limits last, and reports them with `end` or `time_allows`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import index

from stopping import checks
from stopping.errors import Field, InvalidRequest, Phrase, invalid
from stopping.events import Constraint, Finish, Progress, Reason, Snapshot, join_progress, with_calls
from stopping.output import Output
from stopping.request import Compiled, Model, Rules, Steer, compile_rules
from stopping.rules import Guide, Rule, Verdict
from stopping.rules.eos_control import EosControl
from stopping.rules.limit import Limit
from stopping.rules.on_time import OnTime
from stopping.rules.repetition import Loop
from stopping.rules.sentence import SentenceEnd
from stopping.rules.stops import Stops
from stopping.segments.machine import Segments
from stopping.text.matcher import Matcher
from stopping.values import are_ints, check_count

_FREE = Constraint()


class Generation:
    """Applies `rules` to one output. The caller owns the model, the sampling and the clock.

    Call `advance(())` once, since a generation may end before its first token. Then, until a `Progress` has a `Finish`,
    pass `advance` the tokens of `forced()`, or if there are none, a token sampled under `constraint()`.

    Feed the model only the tokens in `Progress.tokens`. A format or a tool call may reject a token and force nothing in
    its place. The next `constraint()` is then narrower, and you sample again at the same position.

    `resume` is an earlier `Finish.snapshot`, for the same prompt and rules. `compiled` is internal. Raises
    `InvalidRequest` for invalid rules or an invalid snapshot. After the `Finish`, methods that would change the state
    raise `RuntimeError`. Not safe for use by two threads at once.
    """

    def __init__(
        self,
        model: Model,
        rules: Rules,
        prompt: Sequence[int],
        *,
        resume: Snapshot | None = None,
        compiled: Compiled | None = None,
    ) -> None:
        if not isinstance(resume, Snapshot | None):
            raise InvalidRequest(f"resume is a {type(resume).__name__}: give an earlier Finish's snapshot")
        # A tuple of ints is not copied, so that a request's `n` choices share one prompt.
        prompt = prompt if isinstance(prompt, tuple) and are_ints(prompt) else tuple(map(index, prompt))
        earlier = resume.tokens if resume else ()
        if resume:
            # Steering only appends stop strings, so the snapshot's list must begin with the request's.
            if resume.stop_strings[: len(rules.stop_strings)] != rules.stop_strings:
                raise invalid("stopping.stop_strings", " differs from the snapshot's: resume with the same rules")
            rules = replace(rules, stop_strings=resume.stop_strings)
        so_far = Phrase("the prompt with the output so far" if resume else "the prompt")
        checks.check_room(so_far, len(prompt) + len(earlier), model)
        checks.check_tokens("prompt", prompt, model)
        checks.check_rules(rules, model, resumed=bool(resume))
        if rules.tools and not rules.tools.syntax:
            rules = replace(rules, tools=replace(rules.tools, syntax=model.tool_syntax))
        compiled = compiled or compile_rules(rules.stop_patterns, rules.format, rules.tools)

        self._rules, self._size = rules, len(model.vocabulary)
        self._output = output = Output(model, rules, len(prompt), len(earlier))
        reads_layout = resume.has_layout if resume else True
        self._segments = segments = Segments(output, model, rules, prompt, compiled, reads_layout)
        self._matcher = Matcher(output.answer, model.vocabulary, rules.stop_strings, compiled.patterns)
        self._added_stops: list[str] = []
        self._stop_characters = sum(map(len, rules.stop_strings))
        self._stops = stops = Stops(output, self._matcher, rules.include_stop)
        self.lands_on_time = bool(rules.land_on_time) and not checks.obstacle_to_landing(rules)
        in_force = rules if segments.has_format or not rules.format else replace(rules, format=None)
        self._on_time = on_time = OnTime(output, in_force) if self.lands_on_time else None
        self._held_from: Callable[[], int] = stops.held_from
        if on_time:
            self._held_from = lambda: min(stops.held_from(), on_time.held_from())
        in_order: list[Rule | None] = [
            segments if segments.has_format else None,
            self._stops,
            segments.calls,
            None if rules.format else SentenceEnd(output, 0 if rules.resumable else rules.land_within),
            Loop(output, rules.repetition) if rules.repetition else None,
            Limit(output),
            on_time,
        ]
        biased = rules.min_tokens or rules.eos_bias or rules.eos_ramp
        self._eos_control = EosControl(output, model, rules) if biased else None
        guides = [self._eos_control, segments if segments.guides else None]
        self._checks = [rule.check for rule in in_order if rule]
        self._guides: list[Guide] = [guide for guide in guides if guide]
        self._finished = False
        if resume:
            self._replay(resume, model)
        segments.keep_room()
        # The server uses this form of the warnings, in which fields can be renamed: see `stopping.errors`.
        self.phrased_warnings = checks.find_warnings(rules, model, output, compiled)
        self.phrased_warnings += segments.calls.warnings() if segments.calls else ()
        self.warnings = tuple(map(str, self.phrased_warnings))

    def forced(self) -> tuple[int, ...]:
        """The tokens that must come next, in place of sampling. Empty if the model is free to choose."""
        output = self._output
        for guide in self._guides:
            output.forced = output.forced or list(guide.force())
        return tuple(output.forced)

    def constraint(self) -> Constraint:
        """The constraint on the next token, when nothing is `forced`. Valid until the next `advance` or `steer`."""
        constraint = _FREE
        for guide in self._guides:
            constraint = guide.constrain(constraint)
        return constraint

    @property
    def token_limit(self) -> int:
        """The budget, or the room in the context if that is less."""
        return self._output.token_limit

    @property
    def left(self) -> int:
        """How many more tokens the budget and the context allow."""
        return self._output.left

    def free_run(self) -> int:
        """How many tokens the engine may sample under the current constraint, unless the output or trace ends."""
        return self._segments.free_run() if self._is_bias_steady() else 1

    def look_ahead(self, guess: Sequence[int], most: int) -> tuple[tuple[int, ...], tuple[Constraint, ...]]:
        """A draft for speculative decoding, with the constraint before each of its tokens and after the last.

        The draft has at most `most` tokens. It is text that the format leaves almost no choice about, or else the
        longest prefix of `guess` whose constraints can be computed in advance.
        """
        first, most = self.constraint(), max(0, min(most, self._output.left - 1))
        if not self._segments.is_masked:
            draft = self._segments.free_part(guess[:most]) if self._is_bias_steady() else ()
            return draft, (first,) * (len(draft) + 1)
        draft, masks = self._segments.look_ahead(guess, most)
        later = [Constraint(mask) for mask in masks]
        if self._eos_control:
            later = [self._eos_control.constrain(constraint, ahead) for ahead, constraint in enumerate(later, 1)]
        return draft, (first, *later)

    def advance(self, tokens: Sequence[int], overruled: Sequence[bool] = ()) -> Progress:
        """Take tokens in order, until the generation ends or a rule rejects one. Any later tokens are dropped.

        `overruled` says, for each token, whether the mask forbade the model's first choice. It only adds to
        `Finish.overruled_tokens`. Raises `InvalidRequest` for a token outside the vocabulary, or one that a format does
        not allow.
        """
        if self._finished:
            self._require_unfinished()
        # Convert to int: a tensor element hashes differently, and would never be found among the end tokens.
        output, kept, tokens = self._output, 0, (*map(index, tokens),)
        for token in tokens:
            if not 0 <= token < self._size:
                raise InvalidRequest(f"advance was given {token} but the model's tokens are 0 to {self._size - 1}")
        verdict = None if tokens else self._check()
        for token in tokens:
            if self._guides:
                if (verdict := self._vet(token)) or output.choose_again or output.forced[:1] not in ([], [token]):
                    break
                del output.forced[:1]
            kept += 1
            if verdict := self._segments.take(token) or self._check():
                break
        if kept < len(tokens):
            tokens = tokens[:kept]
        if True in overruled:
            output.overruled += sum(overruled[:kept])
        if verdict is not None:
            return self._finish(tokens, verdict)
        return self._segments.release(tokens, self._held_from())

    def steer(self, steer: Steer) -> Progress:
        """Change the rules from the next token on. A budget that is already spent ends the generation here.

        Raises `InvalidRequest`, having changed nothing, for stop strings that cannot be added.
        """
        self._require_unfinished()
        if added := steer.add_stop_strings:
            present = len(self._rules.stop_strings) + len(self._added_stops)
            checks.check_stop_strings("steer.add_stop_strings", added, self._rules, present, self._stop_characters)
            self._added_stops += added
            self._stop_characters += sum(map(len, added))
            self._matcher.add_strings(added)
        if steer.max_tokens is not None:
            self._output.set_budget(steer.max_tokens)
        self._output.wrapping_up |= steer.wrap_up
        return self.advance(())

    def time_allows(self, tokens: int) -> Progress:
        """Give an estimate of how many more tokens there is time for, which `land_on_time` uses.

        0 means that time is up, and the generation ends with `TIME`. If a document must be closed first, the result has
        no `Finish` yet: pass the `forced` tokens to `advance`. They need no model step.
        """
        self._require_unfinished()
        check_count(Phrase("the number given to time_allows"), tokens)
        if self._on_time:
            # Fix the tokens that are already due first, so that the result is the same whether or not the caller has
            # called `forced`.
            self.forced()
            self._on_time.allow(int(tokens))
        progress = self.advance(())
        if tokens == 0 and not progress.finish and not (self._on_time and self.forced()):
            return join_progress([progress, self.end(Reason.TIME)])
        return progress

    def heeds(self, tokens: int, streamed: bool) -> bool:
        """Whether `time_allows(tokens)` would change anything. The server sends and records only such estimates."""
        return self._on_time is not None and self._on_time.heeds(tokens, streamed)

    def room_to_close(self) -> int:
        """How many tokens would be forced if the time were up now."""
        return self._segments.room_to_close()

    def end(self, reason: Reason) -> Progress:
        """End now with `TIME`, `CANCELLED` or `SHUTDOWN`, without landing. Other reasons raise `InvalidRequest`."""
        self._require_unfinished()
        if reason not in (Reason.TIME, Reason.CANCELLED, Reason.SHUTDOWN):
            raise InvalidRequest(f"only the tokens can give {reason}: end with TIME, CANCELLED or SHUTDOWN")
        return self._finish((), Verdict(reason))

    def _is_bias_steady(self) -> bool:
        """Whether the bias and the ban on end tokens will stay as they are."""
        return not (self._rules.eos_ramp or len(self._output.tokens) < self._rules.min_tokens)

    def _require_unfinished(self) -> None:
        """Going on after a `Finish` is a fault in the calling code, and so not an `InvalidRequest`."""
        if self._finished:
            raise RuntimeError("the generation has finished")

    def _vet(self, token: int) -> Verdict | None:
        """Let each guide reject the sampled token, by forcing others, asking for a new sample, or ending."""
        self._output.choose_again = False
        if not self.forced():
            for guide in self._guides:
                if isinstance(instead := guide.vet(token), Verdict):
                    return instead
                self._output.forced += instead
        return None

    def _check(self) -> Verdict | None:
        """The first verdict that a rule gives. During a replay every rule reads the output, but none may end it."""
        for check in self._checks:
            if (verdict := check()) and not self._output.replaying:
                return verdict
        return None

    def _finish(self, tokens: tuple[int, ...], verdict: Verdict) -> Progress:
        """The last `Progress`. An output that can be resumed keeps its held text back, and any other releases it."""
        self._finished = True
        output, segments = self._output, self._segments
        # After an end or stop token there is nothing to resume, even if `amend` reports the output as truncated.
        closed_by_token = verdict.matched_token_id is not None
        for guide in self._guides:
            verdict = guide.amend(verdict)
        resumes = verdict.reason is Reason.SHUTDOWN or (verdict.reason.truncated and self._rules.resumable)
        if not resumes or closed_by_token:
            resumes, verdict = False, self._settle(verdict)
        end = output.answer.length if verdict.cut is None else verdict.cut
        progress = segments.release(tokens, min(end, self._held_from()) if resumes else end, final=not resumes)
        finish = Finish(
            reason=verdict.reason,
            completion_tokens=len(output.tokens) - output.earlier,
            landed=verdict.landed,
            matched_text=verdict.matched_text,
            matched_token_id=verdict.matched_token_id,
            cut_pointer=output.cut_pointer if verdict.landed else None,
            overruled_tokens=output.overruled,
            held_text=segments.held_text() if resumes else "",
            snapshot=self._snapshot(verdict) if resumes else None,
            **segments.finish_fields(verdict.reason.truncated),
        )
        return with_calls(progress._replace(finish=finish), progress.tool_calls)

    def _settle(self, verdict: Verdict) -> Verdict:
        """Resolve all held text, now that no more tokens will come."""
        if verdict.cut is None:
            self._segments.stop_waiting(verdict.reason.truncated)
            verdict = self._stops.check() or verdict
        if verdict.matched_token_id is not None:
            shown = verdict.reason is Reason.STOP_TOKEN and self._rules.include_stop
            self._segments.flush(verdict.matched_token_id if shown else None)
        return verdict

    def _snapshot(self, verdict: Verdict) -> Snapshot:
        """The tokens, and the state that replaying them cannot rebuild."""
        output = self._output
        return Snapshot(
            tokens=tuple(output.tokens),
            stop_strings=self._rules.stop_strings + tuple(self._added_stops),
            forced=tuple(output.forced),
            wrapping_up=output.wrapping_up and verdict.reason is not Reason.CANCELLED,
            lost_choice=output.lost_choice,
            cut_pointer=output.cut_pointer,
            out_of_time=output.out_of_time,
            **self._segments.snapshot_fields(),
        )

    def _replay(self, snapshot: Snapshot, model: Model) -> None:
        """Restore the state of a snapshot. Snapshots come from callers, so an impossible one is refused."""
        output, segments = self._output, self._segments
        checks.check_tokens(Phrase(Field("resume_token"), ": output"), snapshot.tokens + snapshot.forced, model)
        if snapshot.forced and not segments.guides:
            raise invalid("resume_token", ": it has forced tokens, and no rule that could have forced them")
        output.replaying = True
        segments.replay(snapshot, self._check)
        output.replaying = False
        output.forced, output.wrapping_up = list(snapshot.forced), snapshot.wrapping_up
        output.out_of_time = snapshot.out_of_time
        output.lost_choice, output.cut_pointer = snapshot.lost_choice, snapshot.cut_pointer
