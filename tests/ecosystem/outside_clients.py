"""Outside clients, each asking for a `Person` in the way that its own docs begin with. This runs in `.tools/clients`.

The first argument is a JSON list of budgets, in which null leaves a client its default. Any further ones pick cases.
The output is a line of JSON a case: its name, and what the caller holds at each budget. The server's address comes in
the clients' own environment variables.
"""

import asyncio
import json
import os
import sys

import agents
import anthropic
import instructor
import litellm
import openai
import pydantic
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from llama_index.core import PromptTemplate
from llama_index.llms.openai_like import OpenAILike

MODEL = "local"
OPENAI_URL, ANTHROPIC_URL = os.environ["OPENAI_BASE_URL"], os.environ["ANTHROPIC_BASE_URL"]
QUESTION = "My name is Maria and I am 36 years old."
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]}
# Anthropic's SDK has no default, and its docs use this.
ANTHROPIC_BUDGET = {"max_tokens": 1024}
CASES = {}


class Person(pydantic.BaseModel):
    """A person's name and age."""

    name: str
    # A number comes last, so that an object that is cut after one digit, and then mended, is still valid.
    age: int


def case(function):
    """The function takes `{"max_tokens": n}`, or nothing, and returns the objects that its caller ends up with."""
    CASES[function.__name__] = function
    return function


@case
def openai_chat(**budget):
    return [openai.chat.completions.parse(**CHAT, **budget, response_format=Person).choices[0].message.parsed]


@case
def openai_chat_tool(**budget):
    tools = [openai.pydantic_function_tool(Person)]
    reply = openai.chat.completions.parse(**CHAT, **budget, tools=tools, tool_choice="required")
    return [call.function.parsed_arguments for call in reply.choices[0].message.tool_calls]


@case
def openai_responses(max_tokens=openai.omit):
    reply = openai.responses.parse(model=MODEL, input=QUESTION, text_format=Person, max_output_tokens=max_tokens)
    return [reply.output_parsed]


@case
def anthropic_messages(**budget):
    return [
        anthropic.Anthropic().messages.parse(**CHAT, **ANTHROPIC_BUDGET | budget, output_format=Person).parsed_output
    ]


@case
def anthropic_tool_stream(**budget):
    tools = {"tools": [{"name": "Person", "input_schema": Person.model_json_schema()}], "tool_choice": {"type": "any"}}
    with anthropic.Anthropic().messages.stream(**CHAT, **ANTHROPIC_BUDGET | budget, **tools) as stream:
        return [Person(**block.input) for block in stream.get_final_message().content if block.type == "tool_use"]


@case
def langchain_openai(**budget):
    return [ChatOpenAI(model=MODEL, base_url=OPENAI_URL, **budget).with_structured_output(Person).invoke(QUESTION)]


@case
def langchain_anthropic(**budget):
    model = ChatAnthropic(model=MODEL, base_url=ANTHROPIC_URL, **budget)
    return [model.with_structured_output(Person).invoke(QUESTION)]


@case
def litellm_openai(**budget):
    chat = CHAT | {"model": f"openai/{MODEL}", "api_base": OPENAI_URL}
    reply = litellm.completion(**chat, **budget, response_format=Person)
    return [Person.model_validate_json(reply.choices[0].message.content)]


@case
def instructor_openai(**budget):
    client = instructor.from_provider(f"openai/{MODEL}", base_url=OPENAI_URL)
    return [client.create(messages=CHAT["messages"], response_model=Person, **budget)]


@case
def instructor_anthropic(**budget):
    client = instructor.from_anthropic(anthropic.Anthropic())
    return [client.create(**CHAT, **ANTHROPIC_BUDGET | budget, response_model=Person)]


def ask_pydantic_ai(provider, budget):
    return [
        pydantic_ai.Agent(f"{provider}:{MODEL}", output_type=Person).run_sync(QUESTION, model_settings=budget).output
    ]


@case
def pydantic_ai_responses(**budget):
    return ask_pydantic_ai("openai", budget)


@case
def pydantic_ai_chat(**budget):
    return ask_pydantic_ai("openai-chat", budget)


@case
def pydantic_ai_anthropic(**budget):
    return ask_pydantic_ai("anthropic", budget)


@case
def llama_index(**budget):
    model = OpenAILike(model=MODEL, api_base=OPENAI_URL, is_chat_model=True, is_function_calling_model=True, **budget)
    return [model.structured_predict(Person, PromptTemplate(QUESTION))]


def ask_agents(model, budget):
    agent = agents.Agent("Extractor", model=model, output_type=Person, model_settings=agents.ModelSettings(**budget))
    return [agents.Runner.run_sync(agent, QUESTION).final_output]


@case
def agents_responses(**budget):
    return ask_agents(MODEL, budget)


@case
def agents_chat(**budget):
    return ask_agents(agents.OpenAIChatCompletionsModel(MODEL, openai.AsyncOpenAI()), budget)


def outcome(function, budget):
    try:
        held = function() if budget is None else function(max_tokens=budget)
    except Exception as error:
        return {"people": [], "error": f"{type(error).__name__}: {error}"}
    return {"people": [person.model_dump() for person in held if person is not None]}


def main(budgets, *names):
    litellm.telemetry = False
    asyncio.set_event_loop(asyncio.new_event_loop())
    # Some of the clients print their own advice.
    results, sys.stdout = sys.stdout, sys.stderr
    for name in names or CASES:
        outcomes = [outcome(CASES[name], budget) for budget in json.loads(budgets)]
        print(json.dumps([name, outcomes]), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
