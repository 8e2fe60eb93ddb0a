"""OpenAI's chat completions, completions and models, with vLLM's routes for tokens. docs/http.md describes them."""

from __future__ import annotations

import time
from functools import partial

from service.errors import CallError
from service.http.openai.replies import error_body
from service.http.openai.requests import read_request
from service.http.openai.tokens import detokenize, read_tokenize
from service.http.protocol import AnswerRoute, GenerateRoute, Json, LookupRoute, TokenizeRoute
from service.http.translating.models import model_names, unknown_model
from service.model.loaded import LoadedModel
from service.settings import Settings


class OpenAI:
    def __init__(self, settings: Settings) -> None:
        self._models = model_names(settings)
        self._created = int(time.time())
        read = partial(
            read_request, models=self._models, most_choices=settings.max_requests, strict=settings.strict_http
        )
        self.routes = (
            GenerateRoute("/v1/completions", partial(read, chat=False)),
            GenerateRoute("/v1/chat/completions", partial(read, chat=True)),
            LookupRoute("/v1/models", self._describe),
            TokenizeRoute("/tokenize", partial(read_tokenize, models=self._models)),
            AnswerRoute("/detokenize", partial(detokenize, models=self._models)),
        )

    def error_body(self, error: CallError) -> Json:
        return error_body(error)

    def _describe(self, name: str, loaded: LoadedModel) -> Json:
        context = loaded.model.context
        about = {"object": "model", "created": self._created, "owned_by": "stopline", "max_model_len": context}
        if not name:
            return {"object": "list", "data": [{"id": model} | about for model in self._models]}
        if name not in self._models:
            raise unknown_model(name, self._models)
        return {"id": name} | about
