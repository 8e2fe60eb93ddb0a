"""A request that has one chat and one answer, as the Responses and Messages protocols have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from service.http.protocol import AcceptedChoice, Json, ReplyWriter, TokenizeRequest
from service.http.translating.translation import Translation
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True, slots=True)
class SingleRequest:
    # Here `translation.rules` has the input too.
    translation: Translation
    stream: bool
    make_writer: Callable[[AcceptedChoice], ReplyWriter]

    @property
    def starts(self) -> Sequence[pb.Start]:
        return (self.translation.rules,)

    @property
    def labels(self) -> Collection[str]:
        return self.translation.labels

    def name_of(self, choice: int, path: str) -> str:
        return self.translation.name_of(path)

    def writer(self, choices: Sequence[AcceptedChoice], loaded: LoadedModel) -> ReplyWriter:
        return self.make_writer(self.translation.warned(choices)[0])

    def counting(self, **head: str) -> TokenizeRequest:
        """A request to count this request's prompt tokens. `head` has the reply's other fields."""

        def reply(tokens: Sequence[int], warnings: Sequence[str]) -> Json:
            warnings = [*self.translation.warnings, *warnings]
            return {**head, "input_tokens": len(tokens)} | ({"warnings": warnings} if warnings else {})

        return TokenizeRequest(self.translation.rules, self.translation.name_of, reply)
