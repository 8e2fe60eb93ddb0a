"""Probe chats, which show what the configs cannot: what the model does when its answer is over.

The questions are model-written, and each has a short answer. None mentions a marker or a dialogue, so a marker or a
dialogue in a reply is the model's own doing. Decoding is greedy, so that a verdict can be repeated.
"""

from __future__ import annotations

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from service.model.checkpoint import Checkpoint
from service.model.finding import Finding
from service.model.findings import TurnMarks, how_to_name
from service.telemetry.finishes import reason_name
from stopline import Client
from stopline.v1 import generation_pb2 as pb
from stopping import Vocabulary
from stopping.segments.families import family_of

QUESTIONS = (
    "What is the capital of France?",
    "What is 2 + 2? Give only the number.",
    "Say hello.",
    "Is ice cold? Answer yes or no.",
    "Name one colour.",
    "What is the opposite of up?",
    "Thank you, that is all.",
    "In one sentence, what is a dog?",
)
# Before a model is said not to stop, one probe gets this many times the budget.
SECOND_CHANCE = 8
# End markers that a model may have learnt to spell from other models' output.
_FOREIGN_MARKERS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_PLAIN_TURN = re.compile(r"\n[ \t]*(?:#+ *)?(?:User|USER|Human|HUMAN|Instruction) ?:")
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class ProbeChat:
    question: str
    answer: str
    reason: str
    tokens: int
    token_limit: int
    highest_eos_probability: float
    # An end marker that was spelled with ordinary tokens, and the text with which a user's turn was opened.
    spelled: str | None
    invented: str | None
    # Special tokens that the model generated, and after which it went on.
    passed_over: tuple[int, ...]


@dataclass(frozen=True)
class ProbeResults:
    probes: list[ProbeChat]
    findings: list[Finding]
    notes: list[str]


def fill_in_probe(start: pb.Start, model: pb.DescribeResponse, system: str | None, question: str, budget: int) -> None:
    if system is not None:
        start.chat.messages.add(role="system", content=system)
    start.chat.messages.add(role="user", content=question)
    start.stopping.max_tokens, start.stopping.fail_on_truncation = budget, False
    if model.HasField("reasoning"):
        # The probe tests how the answer ends, so thinking must leave room for an answer.
        start.reasoning.max_tokens = budget // 2


class Prober:
    """Runs the probe chats, and draws findings from them.

    Without the checkpoint's `vocabulary` and `marks`, it sees an invented turn only in plain text such as "User:".
    """

    def __init__(
        self,
        client: Client,
        model: pb.DescribeResponse,
        vocabulary: Vocabulary | None,
        marks: TurnMarks | None,
        system: str | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._client, self._model, self._vocabulary, self._system = client, model, vocabulary, system
        self._marks, self._checkpoint = marks or TurnMarks("", ""), checkpoint
        # An end token that is an ordinary word is no marker.
        own = [entry.text for entry in model.end_tokens if re.fullmatch(r"[<\[]\S+[>\]]", entry.text)]
        self._markers = [marker for marker in dict.fromkeys([self._marks.closer, *own, *_FOREIGN_MARKERS]) if marker]

    def examine(self, budget: int) -> ProbeResults:
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            probes = list(pool.map(lambda question: self._ask(question, budget), QUESTIONS))
        notes = []
        cut = [probe for probe in probes if probe.reason == "MAX_TOKENS"]
        if cut and 2 * sum(probe.reason != "EOS" for probe in probes) > len(probes):
            again = probes[probes.index(cut[0])] = self._ask(cut[0].question, budget * SECOND_CHANCE)
            # If this probe ends with a larger budget, the other cut probes are taken to be merely long too.
            excused = again.reason == "EOS"
            if again.reason == "MAX_TOKENS" and again.token_limit < budget * SECOND_CHANCE:
                excused = True
                notes.append(f"the server's cap of {again.token_limit} tokens is too low to tell if the model stops")
        else:
            excused = True
        unended = [probe for probe in probes if probe.reason != "EOS"]
        endless = [probe for probe in unended if not (excused and probe.reason == "MAX_TOKENS")]
        findings = [*self._marker_findings(probes), *self._silence_findings(probes)]
        # Any model loops now and then under greedy decoding.
        if 2 * len(endless) > len(probes):
            findings.append(self._will_not_stop(endless, len(probes)))
        elif unended:
            notes.append(f"{len(unended)} of {len(probes)} probes ran long or looped, which alone is no fault")
        return ProbeResults(probes, findings, notes)

    def _ask(self, question: str, budget: int) -> ProbeChat:
        start = pb.Start(trace_eos=True, sampling=pb.Sampling(temperature=0))
        fill_in_probe(start, self._model, self._system, question, budget)
        start.stopping.repetition.max_period, start.stopping.repetition.repeats = 64, 12
        reply = self._client.complete(start)
        text, tokens = reply.output.text, list(reply.output.token_ids)
        said = tokens[:-1] if reply.finish.HasField("matched_token_id") else tokens
        return ProbeChat(
            question=question,
            answer=text,
            reason=reason_name(reply.finish),
            tokens=len(tokens),
            token_limit=reply.started.token_limit,
            highest_eos_probability=max(reply.output.eos_probabilities, default=0.0),
            # Special tokens are hidden from the text, so a spelling that shows there was made of ordinary tokens.
            spelled=min((marker for marker in self._markers if marker in text), key=text.find, default=None),
            invented=self._invented_turn(text, said[reply.finish.usage.reasoning_tokens :]),
            passed_over=self._passed_over(said),
        )

    def _invented_turn(self, text: str, tokens: list[int]) -> str | None:
        opener = self._marks.user_opener
        if opener and self._vocabulary:
            pieces = self._vocabulary.pieces
            if opener.encode() in b"".join(pieces[token] for token in tokens if token < len(pieces)):
                return opener
        return found[0] if (found := _PLAIN_TURN.search(text)) else None

    def _passed_over(self, tokens: list[int]) -> tuple[int, ...]:
        if not self._vocabulary:
            return ()
        family = family_of(self._model.reasoning.open, self._model.reasoning.close)
        headers = (header.start + header.end for header in family.headers)
        markers = "\0".join((family.open, family.close, family.footer, *headers)).encode()
        special = (token for token in dict.fromkeys(tokens) if token in self._vocabulary.special)
        return tuple(token for token in special if self._vocabulary.pieces[token] not in markers)

    def _marker_findings(self, probes: list[ProbeChat]) -> list[Finding]:
        findings = []
        if spelling := [probe for probe in probes if probe.spelled]:
            marker = spelling[0].spelled
            findings.append(
                Finding(
                    "spells-end-marker",
                    f"in {len(spelling)} of {len(probes)} probes the model wrote {marker!r} as ordinary text, which "
                    "does not end an answer",
                    f"send {marker!r} as a stop string; to cure it, train on data in which the marker is one token",
                )
            )
        if inventing := [probe for probe in probes if probe.invented]:
            opener = inventing[0].invented
            findings.append(
                Finding(
                    "invents-next-turn",
                    f"in {len(inventing)} of {len(probes)} probes the model went on to write the user's turn, "
                    f"opening it with {opener!r}",
                    f"send {opener!r} as a stop string, and check that the chat template is the one used in training",
                )
            )
        return findings

    def _silence_findings(self, probes: list[ProbeChat]) -> list[Finding]:
        silent = sum(probe.reason == "EOS" and not probe.answer.strip() for probe in probes)
        if 2 * silent <= len(probes):
            return []
        problem = f"in {silent} of {len(probes)} probes the model ended before it had said anything"
        fix = (
            "check that the chat template opens the assistant's turn, and that no end token is one that starts answers"
        )
        return [Finding("says-nothing", problem, fix)]

    def _will_not_stop(self, endless: list[ProbeChat], total: int) -> Finding:
        longest = max(endless, key=lambda probe: probe.tokens)
        looped = sum(probe.reason == "REPETITION" for probe in endless)
        problem = (
            f"{len(endless)} of {total} probes never reached an end token ({looped} looped); the longest ran for "
            f"{longest.tokens} tokens, to {longest.answer[-_SHOWN_CHARACTERS:]!r}, and its probability of ending never "
            f"passed {longest.highest_eos_probability:.2g}"
        )
        fix = "check that training kept the end token in its labels; until then, send a stop string or an eos_ramp"
        firsts = Counter(probe.passed_over[0] for probe in endless if probe.passed_over)
        if firsts and self._vocabulary:
            [(token, _)] = firsts.most_common(1)
            fix = (
                f"the model wrote {token} {self._vocabulary.pieces[token].decode()!r} and went on: if that is its "
                f"ending, {how_to_name(self._checkpoint, token)}, or serve with --add-end-tokens {token}"
            )
        return Finding("will-not-stop", problem, fix)
