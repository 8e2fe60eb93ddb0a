"""A probe chat with a tool, which shows whether the model's calls can be read in the syntax that the server has."""

from __future__ import annotations

import json
from dataclasses import dataclass

import grpc

from service.commands.doctor.probes import fill_in_probe
from service.telemetry.finishes import reason_name
from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb

QUESTION = "What is the weather in Oslo?"
_CITY = {"city": {"type": "string", "description": "The city's name."}}
_TOOL = pb.Tool(
    name="get_weather",
    description="Get the current weather in a city.",
    parameters=json.dumps({"type": "object", "properties": _CITY, "required": ["city"]}),
)


@dataclass(frozen=True)
class CallProbe:
    choice: str
    # The call's name and arguments, if there was one.
    call: str | None = None
    answer: str = ""
    reason: str = ""
    # Why the server would not run it.
    refusal: str | None = None


def probe_call(client: Client, model: pb.DescribeResponse, system: str | None, budget: int) -> list[CallProbe]:
    """Ask with the tool optional and, if there is no call, with it required. Neither outcome is a finding."""

    def ask(choice: str) -> CallProbe:
        start = pb.Start(sampling=pb.Sampling(temperature=0), tools=pb.Tools(definitions=[_TOOL], parallel=False))
        start.tools.choice = pb.TOOL_CHOICE_AUTO if choice == "auto" else pb.TOOL_CHOICE_REQUIRED
        fill_in_probe(start, model, system, QUESTION, budget)
        try:
            reply = client.complete(start)
        except Error as error:
            if error.code is not grpc.StatusCode.INVALID_ARGUMENT:
                raise
            return CallProbe(choice, refusal=str(error))
        call = next((f"{call.name} {call.arguments}" for call in reply.output.tool_calls), None)
        return CallProbe(choice, call, reply.output.text, reason_name(reply.finish))

    first = ask("auto")
    return [first] if first.call or first.refusal else [first, ask("required")]
