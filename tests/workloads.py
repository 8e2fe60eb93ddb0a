"""Requests whose answers are hard to continue exactly, and a load that restarts the replicas under them."""

import contextlib
import json
import signal
import socket
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import stopline
from stopline import Start
from tests.running import eventually, serving

SCHEMA = {
    "type": "object",
    "properties": {
        "notes": {"type": "array", "items": {"type": "string", "minLength": 400}, "minItems": 0},
        "count": {"type": "integer"},
    },
    "required": ["notes", "count"],
    "additionalProperties": False,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def hard_requests(tokens):
    """Greedy, sampled, with a format that lands, with held text, and with reasoning that is cut."""
    prompt, long = "Write a long story about a lighthouse.", {"max_tokens": tokens, "ignore_eos": True}
    sampled = {"temperature": 1, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "seed": 7}
    story = {"type": "object", "properties": {"story": {"type": "string", "minLength": tokens // 2}, "rest": SCHEMA}}
    story |= {"required": ["story", "rest"], "additionalProperties": False}
    # Each letter might begin a stop, so the text's tail is nearly always held.
    nearly = [letter + "\0never" for letter in string.ascii_letters]
    return {
        "greedy": Start(prompt=prompt, sampling={"temperature": 0}, stopping=long),
        "sampled": Start(prompt=prompt, sampling=sampled, stopping=long),
        "schema": Start(
            prompt=prompt, sampling=sampled, stopping={"max_tokens": tokens}, format={"json_schema": json.dumps(story)}
        ),
        "held": Start(
            prompt=prompt, sampling=sampled, stopping=long | {"stop_strings": nearly, "stop_patterns": ["e[^t]*\0\0"]}
        ),
        "reasoning": Start(
            prompt=prompt + "<think>",
            sampling=sampled,
            stopping=long,
            reasoning={"open": "<think>", "close": "</think>", "max_tokens": tokens // 2},
        ),
    }


def essence(response):
    """All of an answer that must not depend on who served it, or in how many parts."""
    finish = type(response.finish)()
    finish.CopyFrom(response.finish)
    for name in ("cached_prompt_tokens", "overruled_tokens"):
        finish.usage.ClearField(name)
    return response.output.text, response.output.reasoning_text, list(response.output.token_ids), finish


def restart_under_load(model, tokens, signals, streams):
    """Restart two replicas in turn while `streams` callers keep asking. Returns the answers, right and wrong."""
    ports, requests = [free_port(), free_port()], hard_requests(tokens)
    done, answers = threading.Event(), []

    def start_replica(port):
        flags = ("--port", port, "--drain-delay", 0, "--drain-grace", 0, "--threads", 1)
        return stack.enter_context(serving(model, *flags))

    def keep_asking(name):
        while not done.is_set():
            answers.append((name, essence(client.complete(requests[name])) == undisturbed[name]))

    def interrupt(replica, number):
        """Frozen first, so that the calls that it has are known to be unfinished."""
        batcher = replica.batcher()
        batcher.suspend()
        if not (running := replica.metric("stopline_requests_running")):
            batcher.resume()
            return 0
        replica.process.send_signal(number)
        if number == signal.SIGKILL:
            batcher.kill()
        replica.process.wait()
        return running

    with contextlib.ExitStack() as stack:
        replicas = [start_replica(port) for port in ports]
        client = stack.enter_context(stopline.Client([replica.address for replica in replicas], patience=120))
        undisturbed = {name: essence(client.complete(start)) for name, start in requests.items()}
        pool = stack.enter_context(ThreadPoolExecutor(streams))
        stack.callback(done.set)
        callers = [pool.submit(keep_asking, list(requests)[index % len(requests)]) for index in range(streams)]
        interrupted = 0
        for turn, number in enumerate(signals):
            replica = replicas[turn % 2]
            eventually(lambda replica=replica: replica.metric("stopline_completion_tokens_total") > tokens, "load")
            interrupted += eventually(lambda replica=replica, number=number: interrupt(replica, number), "load")
            replicas[turn % 2] = start_replica(ports[turn % 2])
        done.set()
        for caller in callers:
            caller.result()
    return {"answers": answers, "interrupted": int(interrupted), "undisturbed": undisturbed}
