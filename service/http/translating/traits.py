"""The few facts about a model that translating a request needs.

The server has them from its `LoadedModel`. `stopline batch` translates the same bodies with no model at hand, and
gets the facts by asking a server.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from service.calls.chats import read_chat
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest


@dataclass(frozen=True, slots=True)
class ModelTraits:
    name: str
    # Whether the model has known reasoning markers.
    thinks: bool
    # Whether its chat template reads the variable `verbosity`.
    reads_verbosity: Callable[[], bool]
    # Whether its chat template can render this chat.
    takes_chat: Callable[[pb.Chat], bool]


AnyModel = LoadedModel | ModelTraits


def traits_of(loaded: AnyModel) -> ModelTraits:
    if isinstance(loaded, ModelTraits):
        return loaded

    def reads_verbosity() -> bool:
        return bool(loaded.template and "verbosity" in loaded.template.program.variables)

    def takes_chat(chat: pb.Chat) -> bool:
        try:
            read_chat(chat, loaded, lambda _: None)
        except InvalidRequest:
            return False
        return True

    return ModelTraits(loaded.name, loaded.markers is not None, reads_verbosity, takes_chat)
