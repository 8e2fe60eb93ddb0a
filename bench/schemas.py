"""Realistic schemas, as Pydantic emits them, each with a prompt that asks for one."""

from datetime import date, datetime
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, create_model


def record(title, /, **fields):
    typed = {name: kind if isinstance(kind, tuple) else (kind, ...) for name, kind in fields.items()}
    return create_model(title, __config__=ConfigDict(extra="forbid"), **typed)


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


class Node(BaseModel):
    name: str
    children: list["Node"]


Address = record("Address", street=str, city=str, postcode=bounded(str, pattern=r"^[0-9]{5}$"))
Item = record("Item", description=str, quantity=bounded(int, ge=1), price=bounded(float, ge=0))
Card = record("Card", kind=Literal["card"], last_four=bounded(str, pattern=r"^[0-9]{4}$"))
Transfer = record("Transfer", kind=Literal["transfer"], iban=bounded(str, min_length=15, max_length=34))
Person = record("Person", name=str, age=bounded(int, ge=0, le=130), city=str)

_MODELS = {
    "a person": Person,
    "a customer with an address": record("Customer", name=str, address=Address, note=(str | None, None)),
    "an invoice": record("Invoice", number=str, items=bounded(list[Item], min_length=1), total=float),
    "a recipe": record("Recipe", title=str, ingredients=bounded(list[str], min_length=3), steps=list[str]),
    "a film review": record("Review", summary=str, stars=bounded(int, ge=1, le=5), recommended=bool),
    "a sentiment judgement": record("Sentiment", reason=str, label=Literal["positive", "neutral", "negative"]),
    "a calendar event": record("Event", title=str, starts=datetime, guests=list[str]),
    "a support ticket": record("Ticket", id=UUID, problem=str, priority=Literal["low", "high"]),
    "a folder tree": Node,
    "a payment": record("Payment", memo=str, method=Annotated[Card | Transfer, Field(discriminator="kind")]),
    "a place on a map": record("Place", name=str, description=str, point=tuple[float, float]),
    "a weather forecast": record("Forecast", days=bounded(list[record("Day", day=date, high=int)], min_length=2)),
    "a quiz question": record("Quiz", question=str, options=bounded(list[str], min_length=4, max_length=4), answer=int),
    "word counts": record("Counts", text=str, counts=dict[str, int]),
    "a search tool call": record("Call", tool=Literal["search"], arguments=record("Query", query=str, limit=int)),
    "a news summary": record("News", headline=bounded(str, max_length=60), points=list[str], topic=str),
    "named entities": record("Entities", entities=list[record("Entity", text=str, kind=Literal["person", "place"])]),
    "a job posting": record("Job", title=str, skills=list[str], salary=bounded(int, ge=10_000, multiple_of=1000)),
    "a software release": record("Release", changes=list[str], version=bounded(str, pattern=r"^\d+\.\d+\.\d+$")),
    "a worked sum": record("Working", steps=list[record("Step", thought=str, result=float | str)], answer=float),
    "a flight booking": record("Flight", passenger=Person, origin=bounded(str, pattern="^[A-Z]{3}$"), seat=str | None),
    "a classification": record("Class", evidence=bounded(str, min_length=20), confidence=bounded(float, gt=0, le=1)),
}
SCHEMAS = {f"Give a detailed example of {what}, as JSON.": model.model_json_schema() for what, model in _MODELS.items()}
