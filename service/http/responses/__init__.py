"""OpenAI's Responses protocol."""

from __future__ import annotations

from service.errors import CallError
from service.http.protocol import Json, Route, event
from service.settings import Settings


class Responses:
    def __init__(self, settings: Settings) -> None:
        self.routes: tuple[Route, ...] = ()

    def error_body(self, error: CallError) -> Json:
        return {"error": {"message": str(error)}}

    def error_event(self, error: CallError) -> bytes:
        return event(self.error_body(error))
