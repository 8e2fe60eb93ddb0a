"""OpenAI's Responses protocol, without stored state. docs/responses-and-messages.md describes it."""

from __future__ import annotations

from functools import partial

from service.errors import CallError
from service.http.protocol import GenerateRoute, Json, TokenizeRoute
from service.http.responses.replies import error_json
from service.http.responses.requests import read_request
from service.http.translating.models import model_names
from service.settings import Settings


class Responses:
    def __init__(self, settings: Settings) -> None:
        read = partial(read_request, models=model_names(settings))
        self.routes = (
            GenerateRoute("/v1/responses", read, strict=True),
            TokenizeRoute(
                "/v1/responses/input_tokens",
                lambda body, loaded: read(body, loaded).counting(object="response.input_tokens"),
            ),
        )

    def error_body(self, error: CallError) -> Json:
        return {"error": error_json(error)}
