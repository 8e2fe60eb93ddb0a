"""Anthropic's Messages protocol. docs/responses-and-messages.md describes it."""

from __future__ import annotations

from functools import partial

from service.errors import CallError
from service.http.anthropic.errors import error_json
from service.http.anthropic.requests import read_request
from service.http.protocol import GenerateRoute, Json, TokenizeRoute
from service.http.translating.models import model_names
from service.settings import Settings


class Anthropic:
    def __init__(self, settings: Settings) -> None:
        read = partial(read_request, models=model_names(settings))
        self.routes = (
            GenerateRoute("/v1/messages", read, strict=True, id_header="request-id"),
            TokenizeRoute("/v1/messages/count_tokens", lambda body, loaded: read(body, loaded).counting()),
        )

    def error_body(self, error: CallError) -> Json:
        return error_json(error)
