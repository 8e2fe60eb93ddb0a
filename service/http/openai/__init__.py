"""OpenAI's chat completions, completions and models. docs/http.md describes them."""

from __future__ import annotations

import base64
import time
from functools import partial

from service.errors import CallError, Status
from service.http.errors import Unfinished
from service.http.openai.requests import read_request, unknown_model
from service.http.protocol import GenerateRoute, Json, LookupRoute, event
from service.model.loaded import LoadedModel
from service.settings import Settings

_ERROR_TYPES = {
    Status.UNAUTHENTICATED: "authentication_error",
    Status.RESOURCE_EXHAUSTED: "rate_limit_error",
    Status.INTERNAL: "server_error",
    Status.UNAVAILABLE: "server_error",
}


class OpenAI:
    def __init__(self, settings: Settings) -> None:
        self._models = tuple(dict.fromkeys((settings.model, *settings.model_aliases)))
        self._created = int(time.time())
        read = partial(
            read_request, models=self._models, most_choices=settings.max_requests, strict=settings.strict_http
        )
        self.routes = (
            GenerateRoute("/v1/completions", partial(read, chat=False)),
            GenerateRoute("/v1/chat/completions", partial(read, chat=True)),
            LookupRoute("/v1/models", self._describe),
        )

    def error_body(self, error: CallError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        body: Json = {"message": str(error), "type": kind, "param": error.field, "code": error.code}
        if isinstance(error, Unfinished):
            # Within `error`, since that is all that the SDKs' exceptions keep.
            body |= {"choices": error.reply["choices"], "usage": error.reply["usage"]}
            if error.resume_token:
                body["resume_token"] = base64.b64encode(error.resume_token).decode()
        return {"error": body}

    def error_event(self, error: CallError) -> bytes:
        return event(self.error_body(error))

    def _describe(self, name: str, loaded: LoadedModel) -> Json:
        context = loaded.model.context
        about = {"object": "model", "created": self._created, "owned_by": "stopline", "max_model_len": context}
        if not name:
            return {"object": "list", "data": [{"id": model} | about for model in self._models]}
        if name not in self._models:
            raise unknown_model(name, self._models)
        return {"id": name} | about
