"""The Python client's names for finish reasons, and its schemas from dicts and Pydantic models."""

import asyncio
import dataclasses
import datetime
import enum
import json
import os
import pickle
import subprocess
import sys
import uuid
from types import MappingProxyType
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, v1

import stopline
from stopline import FinishReason, json_format, tool
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT, ENDLESS, PERSON, WRITES_JSON
from tests.manual import ROOT


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Size(enum.Enum):
    SMALL, LARGE = "små", "large"


class Address(Strict):
    zip_code: str = Field(alias="zipCode", pattern=r"^\d{4}$")
    floor: int | None


class Order(Strict):
    size: Size
    address: Address
    count: int = Field(gt=2)
    note: str | None = None


class Moments(Strict):
    at: datetime.datetime
    day: datetime.date
    hour: datetime.time
    span: datetime.timedelta
    key: uuid.UUID


class Tree(BaseModel):
    name: str
    tags: list["Tree | str"]


class Cat(Strict):
    kind: Literal["cat"] = "cat"


class Dog(Strict):
    kind: Literal["dog"] = "dog"
    age: int


class Owner(Strict):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    pair: tuple[int, str]
    marks: set[int] = Field(min_length=2)


class Unbounded(Strict):
    name: str
    limit: float = float("inf")


@dataclasses.dataclass
class Point:
    y: float
    x: float


class Old(v1.BaseModel):
    name: str


MODELS = [Order, Moments, Tree, Owner]


@pytest.fixture(scope="module")
def client(talker):
    with stopline.Client(talker.address) as made:
        yield made


def test_every_reason_of_the_proto_has_a_name():
    assert {f"FINISH_REASON_{reason}": reason for reason in FinishReason} == dict(pb.FinishReason.items())


def test_a_reason_compares_as_its_number_and_prints_as_its_name(client):
    finish = client.complete(stopline.Start(prompt=ENDLESS, stopping={"max_tokens": 2})).finish
    reason = FinishReason(finish.reason)
    assert finish.reason == FinishReason.MAX_TOKENS == 6
    assert (str(reason), f"{reason:>11}") == ("MAX_TOKENS", " MAX_TOKENS")
    assert pb.Finish(reason=reason).reason == 6
    assert pickle.loads(pickle.dumps(reason)) is reason


def test_a_newer_servers_reason_is_no_error():
    reason = FinishReason(pb.Finish.FromString(b"\x08\x63").reason)
    assert (reason, str(reason)) == (99, "UNKNOWN_99")
    with pytest.raises(ValueError, match="EOS"):
        FinishReason("EOS")


@pytest.mark.parametrize("schema", [PERSON, MappingProxyType(PERSON), json.dumps(PERSON)])
def test_a_schema_is_sent_as_it_is(schema):
    assert json_format(schema, no_landing=True) == pb.Format(json_schema=json.dumps(PERSON), no_landing=True)
    assert tool("f", schema, description="d", strict=True) == pb.Tool(
        name="f", description="d", parameters=json.dumps(PERSON), strict=True
    )
    assert tool("f") == pb.Tool(name="f")


@pytest.mark.parametrize("model", [*MODELS, list[Cat], Point], ids=lambda model: model.__name__)
def test_a_landed_answer_validates_with_its_model(client, model):
    adapter = TypeAdapter(model)
    held_to = json_format(model if model in MODELS else adapter)
    landed = 0
    # The model never closes a document, so the server closes it at several places, or fills in all of it.
    for budget in (20, 64, 140):
        try:
            reply = client.complete(stopline.Start(prompt=WRITES_JSON, format=held_to, stopping={"max_tokens": budget}))
        except stopline.Error as error:
            if "tokens" not in error.details:
                raise
            continue
        adapter.validate_json(reply.output.text)
        landed += reply.finish.landed
    assert landed


def test_an_answer_has_the_models_own_order_and_aliases(talker):
    async def ask():
        async with stopline.AsyncClient(talker.address) as client:
            return await client.complete(
                stopline.Start(chat=CHAT, format=json_format(Order), stopping={"max_tokens": 90})
            )

    order = json.loads(asyncio.run(ask()).output.text)
    assert [name for name in order if name != "note"] == ["size", "address", "count"]
    assert list(order["address"]) == ["zipCode", "floor"]


@pytest.mark.parametrize("model", [Order, Tree])
def test_a_strict_tools_arguments_validate_with_its_model(client, chain_ids, model):
    tools = {"definitions": [tool("f", model, strict=True)], "choice": "TOOL_CHOICE_REQUIRED", "parallel": False}
    # The scripted model knows no such call, so a bias makes it close each string, array and object.
    closing = {chain_ids[mark.encode()]: bias for mark, bias in zip('"]},', (90, 80, 70, 60), strict=True)}
    sampling = {"logit_bias": closing}
    reply = client.complete(stopline.Start(chat=CHAT, tools=tools, sampling=sampling, stopping={"max_tokens": 900}))
    [call] = reply.output.tool_calls
    model.model_validate_json(call.arguments)


@pytest.mark.parametrize(
    ("schema", "error", "words"),
    [
        (Cat(), TypeError, "an instance of Cat: pass the class Cat itself"),
        (Point, TypeError, r"the class Point: .*TypeAdapter"),
        (list[Cat], TypeError, r"the type list\[.*Cat\]: .*TypeAdapter"),
        (TypeAdapter, TypeError, "the class TypeAdapter"),
        (Old, TypeError, r"pass Old.schema\(\)"),
        ({"type": "array", "items": Cat}, ValueError, "it holds the class Cat"),
        (Unbounded, ValueError, "finite numbers, .* in a model's defaults too"),
    ],
)
def test_what_is_no_schema_is_refused_with_the_way_out(schema, error, words):
    with pytest.raises(error, match=f"^schema .*{words}"):
        json_format(schema)
    with pytest.raises(error, match=f"^parameters .*{words}"):
        tool("f", schema)


def test_a_tool_needs_its_name_first():
    with pytest.raises(TypeError, match="name is the class Cat"):
        tool(Cat)


def test_the_client_does_not_import_pydantic():
    program = "import stopline, sys; stopline.json_format({}); stopline.Client; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
def test_a_users_program_passes_a_strict_type_check(tmp_path):
    (tmp_path / "program.py").write_text("""
import pydantic
from stopline import Client, FinishReason, Start, json_format, tool

class Person(pydantic.BaseModel):
    name: str

tools = [tool("a", Person), tool("b", {"type": "object"}), tool("c", pydantic.TypeAdapter(Person))]
finish = Client("").complete(Start(format=json_format(Person), tools={"definitions": tools})).finish
whole: bool = finish.reason == FinishReason.EOS or finish.reason in (FinishReason.TIME, FinishReason["CONTEXT"])
name: str = FinishReason(finish.reason).name
json_format(Person(name=""))  # type: ignore[arg-type]
FinishReason.EOF  # type: ignore[attr-defined]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    variables = os.environ | {"MYPYPATH": str(ROOT / "protos"), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    # The generated stubs have errors of their own, which mypy hides only in an installed package.
    assert "1 source file" in done.stdout, done.stdout + done.stderr
    assert [line for line in done.stdout.splitlines() if ": error" in line and "/v1/" not in line] == []
