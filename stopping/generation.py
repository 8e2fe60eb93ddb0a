"""One generation: tokens in; safe text and a verdict out.

After each token the checks run in this order, and the first that holds is the reason: end token, stop token, format,
stop string or pattern, sentence landing, repetition, budget, context. Stops come before the budget because a delimiter
on the last allowed token is a whole answer. Time is the caller's to check, last, with `end`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import index

from stopping import checks
from stopping.errors import Field, InvalidRequest, Phrase, invalid
from stopping.events import Constraint, Finish, Progress, Reason, Snapshot
from stopping.output import Output
from stopping.request import Compiled, Model, Rules, Steer, compile_rules
from stopping.rules import Guide, Rule, Verdict
from stopping.rules.eos_control import EosControl
from stopping.rules.format import Formatted
from stopping.rules.limit import Limit
from stopping.rules.reasoning import Phase, Thinking
from stopping.rules.repetition import Loop
from stopping.rules.sentence import SentenceEnd
from stopping.rules.stops import Stops
from stopping.text.detokenizer import detokenizer_after
from stopping.text.matcher import Matcher

_FREE = Constraint()


class Generation:
    """Call `advance(())` once, since a generation may end before its first token. Then, until there is a `Finish`:

    take `forced()` if it has tokens, or else have the model choose under `constraint()`, and pass that to `advance`.
    Keep only the tokens that its `Progress` lists.

    Raises `InvalidRequest` for rules that cannot be obeyed. Not safe for use by two threads at once.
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
        prompt, earlier = tuple(map(index, prompt)), resume.tokens if resume else ()
        if resume:
            # Steering only ever adds them, at the end.
            if resume.stop_strings[: len(rules.stop_strings)] != rules.stop_strings:
                raise invalid("stopping.stop_strings", " differs from the snapshot's: resume with the same rules")
            rules = replace(rules, stop_strings=resume.stop_strings)
        so_far = Phrase("the prompt with the output so far" if resume else "the prompt")
        checks.check_room(so_far, len(prompt) + len(earlier), model)
        checks.check_tokens("prompt", prompt, model)
        checks.check_rules(rules, model, resumed=bool(resume))
        compiled = compiled or compile_rules(rules.stop_patterns, rules.format)
        vocabulary, lands = model.vocabulary, not rules.resumable

        self._rules, self._vocabulary, self._size = rules, vocabulary, len(vocabulary)
        self._output = output = Output(model, rules, len(prompt), len(earlier))
        self._detokenizer = detokenizer_after(vocabulary, prompt)
        self._matcher = Matcher(output.answer, vocabulary, rules.stop_strings, compiled.patterns)
        self._stops = Stops(output, self._matcher, rules.include_stop)
        self._thinking = thinking = (
            Thinking(output, vocabulary, self._detokenizer, rules.reasoning, prompt, lands) if rules.reasoning else None
        )
        self._route = thinking.route if thinking else output.answer.add
        formatted = Formatted(output, model, compiled.format, thinking, lands) if compiled.format else None
        self._formatted = formatted
        biased = rules.min_tokens or rules.eos_bias or rules.eos_ramp
        in_order: list[Rule | None] = [
            formatted,
            self._stops,
            None if formatted else SentenceEnd(output, rules.land_within if lands else 0),
            Loop(output, rules.repetition) if rules.repetition else None,
            Limit(output),
        ]
        self._eos_control = EosControl(output, model, rules) if biased else None
        guides = [self._eos_control, thinking, formatted]
        self._checks = [rule.check for rule in in_order if rule]
        self._guides: list[Guide] = [guide for guide in guides if guide]
        self._finished = False
        if resume:
            self._replay(resume, model)
        self._earlier_reasoning = thinking.token_count if thinking else 0
        if formatted:
            formatted.start()
        self.warnings = checks.find_warnings(rules, model, output, compiled.patterns)

    def forced(self) -> tuple[int, ...]:
        """The tokens that must come next, in place of the model's choice."""
        output = self._output
        for guide in self._guides:
            output.forced = output.forced or list(guide.force())
        return tuple(output.forced)

    def constraint(self) -> Constraint:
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
        """How many tokens can be chosen under the present constraint with none replaced, if nothing ends first."""
        return self._output.left if self._is_steady() and not self._thinking else 1

    def look_ahead(self, guess: Sequence[int], most: int) -> tuple[tuple[int, ...], tuple[Constraint, ...]]:
        """A draft of the next tokens, with the constraint before each of them and after the last.

        The draft is text that the format leaves little choice about, or else as much of `guess` as can be checked.
        """
        first, most = self.constraint(), max(0, min(most, self._output.left - 1))
        if self._formatted:
            draft, masks = self._formatted.look_ahead(most)
            later = [Constraint(mask) for mask in masks]
            if self._eos_control:
                later = [self._eos_control.constrain(constraint, ahead) for ahead, constraint in enumerate(later, 1)]
            return draft, (first, *later)
        draft = tuple(guess[:most]) if self._is_steady() else ()
        return draft, (first,) * (len(draft) + 1)

    def advance(self, tokens: Sequence[int], overruled: Sequence[bool] = ()) -> Progress:
        """Take tokens one at a time, up to the end or to one that a rule replaces.

        `overruled` says, for each token, whether the mask forbade the model's first choice. It is only counted.
        """
        if self._finished:
            self._require_unfinished()
        # A tensor's element hashes unlike its number, and would never be found among the end tokens.
        output, kept, tokens = self._output, 0, tuple(map(index, tokens))
        for token in tokens:
            if not 0 <= token < self._size:
                raise InvalidRequest(f"advance was given {token} but the model's tokens are 0 to {self._size - 1}")
        verdict = None if tokens else self._check()
        for token in tokens:
            if self._guides:
                if (verdict := self._vet(token)) or output.forced[:1] not in ([], [token]):
                    break
                del output.forced[:1]
            kept += 1
            if verdict := self._take(token):
                break
        if True in overruled:
            output.overruled += sum(overruled[:kept])
        if verdict is not None:
            return self._finish(tokens[:kept], verdict)
        text = output.answer.release(self._stops.held_from())
        reasoning_text = self._thinking.release(False) if self._thinking else ""
        # Twice as fast as calling the class, which is a tenth of a token's whole cost.
        return tuple.__new__(Progress, (tokens[:kept], text, reasoning_text, None))

    def steer(self, steer: Steer) -> Progress:
        self._require_unfinished()
        if added := steer.add_stop_strings:
            checks.check_stop_strings("steer.add_stop_strings", added, self._rules, self._rules.stop_strings)
            self._rules = replace(self._rules, stop_strings=self._rules.stop_strings + added)
            self._matcher.set_strings(self._rules.stop_strings)
        if steer.max_tokens is not None:
            self._output.set_budget(steer.max_tokens)
        self._output.wrapping_up |= steer.wrap_up
        return self.advance(())

    def end(self, reason: Reason) -> Progress:
        """End for a reason that is not in the tokens: `TIME`, `CANCELLED` or `SHUTDOWN`."""
        self._require_unfinished()
        if reason not in (Reason.TIME, Reason.CANCELLED, Reason.SHUTDOWN):
            raise InvalidRequest(f"only the tokens can give {reason}: end with TIME, CANCELLED or SHUTDOWN")
        return self._finish((), Verdict(reason))

    def _is_steady(self) -> bool:
        """Whether the constraint will stay as it is."""
        return not (self._formatted or self._rules.eos_ramp or len(self._output.tokens) < self._rules.min_tokens)

    def _require_unfinished(self) -> None:
        if self._finished:
            raise RuntimeError("the generation has finished")

    def _vet(self, token: int) -> Verdict | None:
        if not self.forced():
            for guide in self._guides:
                if isinstance(instead := guide.vet(token), Verdict):
                    return instead
                self._output.forced += instead
        return None

    def _take(self, token: int) -> Verdict | None:
        output = self._output
        output.tokens.append(token)
        if token in output.final_tokens:
            return Verdict(Reason.EOS if token in output.end_tokens else Reason.STOP_TOKEN, matched_token_id=token)
        if token in self._vocabulary.special:
            self._route(self._vocabulary.pieces[token].decode(), True)
        else:
            self._route(self._detokenizer.push(token), False)
        return self._check()

    def _check(self) -> Verdict | None:
        for check in self._checks:
            if (verdict := check()) and not self._output.replaying:
                return verdict
        return None

    def _finish(self, tokens: tuple[int, ...], verdict: Verdict) -> Progress:
        self._finished = True
        output, thinking = self._output, self._thinking
        for guide in self._guides:
            verdict = guide.amend(verdict)
        closed_by_token = bool(output.tokens) and output.tokens[-1] in output.final_tokens
        resumes = verdict.reason is Reason.SHUTDOWN or (verdict.reason.truncated and self._rules.resumable)
        if not resumes or closed_by_token:
            resumes, verdict = False, self._settle(verdict)
        end = output.answer.length if verdict.cut is None else verdict.cut
        text = output.answer.release(min(end, self._stops.held_from()) if resumes else end)
        reasoning_text = thinking.release(not resumes) if thinking else ""
        held_text = output.answer.since(output.answer.sent) + (thinking.waiting_text if thinking else "")
        finish = Finish(
            reason=verdict.reason,
            completion_tokens=len(output.tokens) - output.earlier,
            landed=verdict.landed,
            matched_text=verdict.matched_text,
            matched_token_id=verdict.matched_token_id,
            cut_pointer=output.cut_pointer if verdict.landed else None,
            reasoning_tokens=max(0, thinking.token_count - self._earlier_reasoning) if thinking else 0,
            overruled_tokens=output.overruled,
            reasoning_cut=output.reasoning_cut,
            reasoning_open=bool(thinking and thinking.phase is Phase.THINKING),
            held_text=held_text if resumes else "",
            snapshot=self._snapshot(verdict) if resumes else None,
        )
        return Progress(tokens, text, reasoning_text, finish)

    def _settle(self, verdict: Verdict) -> Verdict:
        """Decide all text that was waiting for tokens which will now never come."""
        if self._thinking and self._thinking.phase is Phase.UNDECIDED and verdict.cut is None:
            self._thinking.decline()
            verdict = self._stops.check() or verdict
        if (token := verdict.matched_token_id) is not None:
            shown = verdict.reason is Reason.STOP_TOKEN and self._rules.include_stop
            text = self._detokenizer.push(token) if shown and token not in self._vocabulary.special else ""
            (self._thinking.add_last if self._thinking else self._output.answer.add)(text + self._detokenizer.flush())
        return verdict

    def _snapshot(self, verdict: Verdict) -> Snapshot:
        output = self._output
        return Snapshot(
            tokens=tuple(output.tokens),
            stop_strings=self._rules.stop_strings,
            answer_sent=output.answer.sent,
            trace_sent=output.trace.sent,
            forced=tuple(output.forced),
            reasoning_cut=output.reasoning_cut,
            reasoning_barred=output.reasoning_barred,
            wrapping_up=output.wrapping_up and verdict.reason is not Reason.CANCELLED,
            lost_choice=output.lost_choice,
            cut_pointer=output.cut_pointer,
        )

    def _replay(self, snapshot: Snapshot, model: Model) -> None:
        output = self._output
        checks.check_tokens(Phrase(Field("resume_token"), ": output"), snapshot.tokens + snapshot.forced, model)
        if snapshot.forced and not (self._thinking or self._formatted):
            raise invalid("resume_token", ": it has forced tokens, and no rule that could have forced them")
        if snapshot.reasoning_barred and self._thinking:
            output.reasoning_barred = True
            self._thinking.decline()
        output.replaying = True
        for token in snapshot.tokens:
            if self._take(token):
                raise invalid("resume_token", ": its output has already ended")
        output.replaying = False
        for transcript, sent in ((output.answer, snapshot.answer_sent), (output.trace, snapshot.trace_sent)):
            if not 0 <= sent <= transcript.length:
                raise invalid("resume_token", ": its text does not match its tokens")
            transcript.release(sent)
        output.forced = list(snapshot.forced)
        output.reasoning_cut, output.wrapping_up = snapshot.reasoning_cut, snapshot.wrapping_up
        output.lost_choice, output.cut_pointer = snapshot.lost_choice, snapshot.cut_pointer
