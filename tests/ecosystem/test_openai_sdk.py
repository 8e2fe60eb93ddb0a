"""OpenAI's SDK against the real model."""

import openai
import pydantic
import pytest

from tests.end_to_end.web import sdk
from tests.running import SMOL, serving

pytestmark = pytest.mark.slow


class City(pydantic.BaseModel):
    name: str
    country: str


@pytest.fixture(scope="module")
def client():
    with serving(SMOL) as server, sdk(server) as client:
        yield client


def asking(question):
    return {"model": SMOL, "messages": [{"role": "user", "content": question}], "temperature": 0}


def test_a_chat_ends_its_turn_and_streams_the_same_text(client):
    question = asking("What is the capital of France?")
    [choice] = client.chat.completions.create(**question).choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    chunks = client.chat.completions.create(**question, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_no_part_of_a_stop_is_streamed(client):
    chunks = client.completions.create(model=SMOL, prompt="One, two, three,", stop=", si", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " four, five"


def test_parse_gives_a_model_and_raises_for_a_landed_one(client):
    question = asking("Give the capital of France as JSON, with its name and country.") | {"response_format": City}
    assert client.chat.completions.parse(**question).choices[0].message.parsed == City(name="Paris", country="France")
    with pytest.raises(openai.LengthFinishReasonError) as caught:
        client.chat.completions.parse(**question, max_tokens=12)
    assert City.model_validate_json(caught.value.completion.choices[0].message.content)
