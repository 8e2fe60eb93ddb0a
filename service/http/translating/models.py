"""The names by which a request may ask for the model."""

from __future__ import annotations

from collections.abc import Collection

from service.http.errors import Refusal
from service.http.fields import Fields
from service.settings import Settings
from stopping.errors import excerpt


def model_names(settings: Settings) -> tuple[str, ...]:
    return tuple(dict.fromkeys((settings.model, *settings.model_aliases)))


def read_model(body: Fields, models: Collection[str]) -> str | None:
    """The name that the caller used, if any."""
    if (model := body.take("model", str)) and model not in models:
        raise unknown_model(model, models)
    return model


def unknown_model(model: str, models: Collection[str]) -> Refusal:
    cause = f"model is {excerpt(model)} but this server has {', '.join(map(repr, models))}: name that, or leave it out"
    return Refusal(cause, 404, "model_not_found", "model")
