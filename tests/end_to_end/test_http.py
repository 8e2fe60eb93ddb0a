"""OpenAI's protocol: what a request means, and what comes back."""

import json
import random

import openai
import pytest

from tests.end_to_end.calls import CHAT, COUNT, ENDLESS, PERSON, SPLITS_A_CHARACTER, THINKS, WRITES_JSON, complete
from tests.end_to_end.web import CHATS, COMPLETIONS, ask, sdk

MESSAGES = CHAT["messages"]
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}


@pytest.fixture(scope="module")
def client(talker):
    with sdk(talker) as client:
        yield client


@pytest.fixture(scope="module")
def model(client):
    [listed] = client.models.list()
    assert client.models.retrieve(listed.id) == listed
    return listed.id


def choice(server, path=COMPLETIONS, **body):
    reply = ask(server, path, body)
    assert reply.status == 200, reply.body
    [only] = reply.json["choices"]
    return only


def test_a_chat_has_openais_shape_and_the_exact_finish(client, model):
    reply = client.chat.completions.create(model=model, messages=MESSAGES, stop="four")
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    [answer] = reply.choices
    assert (answer.message.role, answer.message.content) == ("assistant", "One, two, three, ")
    assert (answer.finish_reason, answer.finish["reason"]) == ("stop", "FINISH_REASON_STOP_STRING")
    assert (answer.finish["matched_text"], answer.finish["truncated"]) == ("four", False)
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (4, reply.usage.prompt_tokens + 4)
    assert reply.id == f"chatcmpl-{reply._request_id}" == f"chatcmpl-{answer.started['request_id']}"


def test_a_stream_has_a_role_first_one_ending_and_then_its_usage(client, model):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 3}
    *chunks, last = client.chat.completions.create(model=model, messages=MESSAGES, **options)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content for part in parts) == "One, two, three"
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens, {chunk.usage for chunk in chunks}) == ([], 3, {None})


def test_the_sdks_own_accumulator_puts_a_stream_together(client, model):
    with client.chat.completions.stream(model=model, messages=MESSAGES, n=2, logprobs=True) as stream:
        answers = stream.get_final_completion().choices
    assert [(answer.message.content, len(answer.logprobs.content)) for answer in answers] == [(COUNT, 7)] * 2
    assert [answer.finish_reason for answer in answers] == ["stop"] * 2


def test_a_reply_can_be_sent_back_as_history_and_content_may_be_parts(client, talker, model):
    first = client.chat.completions.create(model=model, messages=MESSAGES).choices[0].message
    parts = [{"type": "text", "text": "Count"}, {"type": "text", "text": "<eot>again"}]
    history = [*MESSAGES, first.model_dump() | {"reasoning_content": "hm"}, {"role": "user", "content": parts}]
    plain = [*MESSAGES, {"role": "assistant", "content": COUNT}, {"role": "user", "content": "Count\n<eot>again"}]
    usage = client.chat.completions.create(model=model, messages=history).usage
    assert usage.prompt_tokens == complete(talker, chat={"messages": plain}).started.prompt_tokens


@pytest.mark.parametrize("form", [AS_PERSON, {"type": "json_object"}])
def test_json_lands_and_says_that_it_was_cut(talker, form):
    answer = choice(talker, prompt=WRITES_JSON, response_format=form, max_tokens=24)
    assert json.loads(answer["text"])["name"] == "Ada"
    assert (answer["finish_reason"], answer["finish"]["landed"]) == ("length", True)
    assert answer["finish"]["cut_pointer"].startswith("/tags")


def test_the_trace_is_apart_from_the_answer(talker):
    body = {"prompt": THINKS, "reasoning": {"open": "<think>", "close": "</think>"}, "stop": [" Q:"]}
    whole = ask(talker, COMPLETIONS, body).json
    assert (whole["choices"][0]["reasoning_content"], whole["choices"][0]["text"]) == ("Let me see Q:", "Seven.")
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    parts = [event["choices"][0] for event in ask(talker, COMPLETIONS, body | {"stream": True}).events[:-1]]
    assert "".join(part.get("reasoning_content", "") for part in parts) == "Let me see Q:"


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop_patterns": ["T.ck t[u]"]}, "Tick tock. ", "STOP_PATTERN"),
        ({"stop": "tock", "include_stop_str_in_output": True}, "Tick tock", "STOP_STRING"),
        ({"max_tokens": 5, "land_within": 4}, "Tick tock.", "MAX_TOKENS"),
        ({"max_tokens": 0}, "", "MAX_TOKENS"),
        ({"max_tokens": 2.0, "max_completion_tokens": 2, "top_k": -1, "seed": -1}, "Tick tock.", "MAX_TOKENS"),
        ({"repetition": {"max_period": 4, "repeats": 2}}, None, "REPETITION"),
        ({"eos_bias": 100}, "", "EOS"),
        ({"eos_ramp": {"start_tokens": 1, "target_tokens": 2, "bias": 100}}, "Tick tock.", "EOS"),
        ({"max_time_ms": 1}, None, "TIME"),
        ({"format": {"regex": "Tick"}}, "Tick", "FORMAT_COMPLETE"),
    ],
)
def test_our_own_rules_are_extra_fields(talker, fields, text, reason):
    answer = choice(talker, prompt=ENDLESS, **fields)
    assert answer["finish"]["reason"] == f"FINISH_REASON_{reason}"
    assert text in (None, answer["text"])


def test_fields_that_ask_for_nothing_are_accepted(talker):
    idle = {"user": "u", "tools": [], "tool_choice": "auto", "store": False, "best_of": 1, "stop": None, "model": None}
    idle |= {"response_format": {"type": "text"}, "logit_bias": {}, "top_logprobs": 0, "reasoning_effort": None}
    assert choice(talker, CHATS, messages=MESSAGES, **idle)["message"]["content"] == COUNT


def test_a_cut_answer_resumes_from_its_token(talker):
    first = choice(talker, CHATS, messages=MESSAGES, max_tokens=3, stop=["three!"], resumable=True)
    rest = choice(talker, CHATS, messages=[], resume_token=first["finish"]["resume_token"])
    assert (first["finish"]["held_text"], first["message"]["content"] + rest["message"]["content"]) == ("three", COUNT)


def test_offsets_after_a_resume_count_the_text_that_was_held(talker):
    first = choice(talker, prompt=ENDLESS, max_tokens=2, stop=" tock. X", resumable=True, logprobs=0)
    rest = choice(talker, resume_token=first["finish"]["resume_token"], max_tokens=2)
    assert (rest["text"], rest["logprobs"]["text_offset"]) == (" tock. Tack tuck.", [6, 11])


def test_usage_can_come_with_every_chunk(talker):
    body = {"messages": MESSAGES, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    counts = [chunk["usage"]["completion_tokens"] for chunk in ask(talker, CHATS, body).events[:-1]]
    assert (counts, counts[-1]) == (sorted(counts), 7)


def test_what_other_servers_callers_send_by_habit_is_accepted(talker):
    habits = {"priority": 0, "bad_words": [], "typical_p": 1.0, "chat_template_kwargs": {"enable_thinking": False}}
    history = [*MESSAGES, {"role": "assistant", "content": "{}", "parsed": {}}, *MESSAGES]
    assert ask(talker, CHATS, habits | {"messages": history}).json["choices"][0]["message"]["content"] == COUNT
    assert choice(talker, prompt=THINKS, logprobs=False)["logprobs"] is None


def test_a_prompt_that_is_too_long_has_openais_code_and_a_compressed_body_is_named(llama):
    for path, body in ((COMPLETIONS, {"prompt": "a" * 600}), (CHATS, user("a" * 60_000))):
        assert ask(llama, path, body).json["error"]["code"] == "context_length_exceeded"
    assert ask(llama, COMPLETIONS, b"", headers={"content-encoding": "gzip"}).status == 415


def test_warnings_and_end_probabilities_reach_the_caller(talker):
    answer = choice(talker, prompt=ENDLESS, stop=".", trace_eos=True)
    assert ("ordinary prose" in answer["started"]["warnings"][0], len(answer["eos_probabilities"])) == (True, 2)
    [warning] = choice(talker, prompt=THINKS, max_completion_tokens=10**6)["started"]["warnings"]
    assert warning.startswith("max_completion_tokens is 1000000")


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_ordered_by_prompt_and_each_has_its_own_seed(llama, stream):
    rules = {"max_tokens": 12, "ignore_eos": True}
    sampling = {"temperature": 2, "top_p": 0.9, "top_k": 50, "min_p": 0.001, "repetition_penalty": 1.5}
    sampling |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
    body = {"prompt": ["ab", [70, 71, 72]], "n": 3, "seed": 7, "logit_bias": {"80": 2}, "stream": stream}
    reply = ask(llama, COMPLETIONS, body | rules | sampling | {"stream_options": {"include_usage": True}})
    messages, texts = reply.events[:-1] if stream else [reply.json], [""] * 6
    for part in (part for message in messages for part in message["choices"]):
        texts[part["index"]] += part["text"]
    wanted = [
        complete(llama, **given, stopping=rules, sampling=sampling | {"seed": seed, "logit_bias": {80: 2}})
        for given in ({"prompt": "ab"}, {"tokens": {"ids": [70, 71, 72]}})
        for seed in (7, 8, 9)
    ]
    assert texts == [answer.output.text for answer in wanted]
    assert len(set(texts)) == 6
    usage = messages[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (wanted[0].started.prompt_tokens + 3, 72)


@pytest.mark.parametrize("budget", [0, 3])
def test_echo_scores_the_prompt_as_grpc_does(llama, budget):
    answer = choice(llama, prompt="héllo", echo=True, logprobs=2, max_tokens=budget, temperature=0, ignore_eos=True)
    rules = {"stopping": {"max_tokens": budget, "ignore_eos": True}, "sampling": {"temperature": 0}}
    wanted = complete(llama, prompt="héllo", logprobs={"top": 2, "prompt": True}, **rules).output
    scores = answer["logprobs"]
    assert answer["text"] == "héllo" + wanted.text
    assert scores["token_logprobs"] == [None, *(s.logprob for s in (*wanted.prompt_logprobs, *wanted.logprobs))]
    assert scores["tokens"][:6] == ["h", "bytes:\\xc3", "bytes:\\xa9", "l", "l", "o"]
    assert scores["text_offset"][:7] == [0, 1, 1, 2, 3, 4, 5][: 6 + bool(budget)]
    for token, logprob, top in list(zip(*map(scores.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True))[
        1:
    ]:
        assert (top[token], len(top) in (2, 3)) == (logprob, True)


def test_streamed_logprobs_join_to_the_unstreamed_ones(talker, chain_ids):
    body = {"prompt": [chain_ids[b"<eot>"], chain_ids[SPLITS_A_CHARACTER.encode()]], "echo": True, "logprobs": 0}
    whole = choice(talker, **body)
    parts = [event["choices"][0] for event in ask(talker, COMPLETIONS, body | {"stream": True}).events[:-1]]
    assert whole["text"] == "".join(part["text"] for part in parts) == "<eot>Ucafé <end>!after"
    assert whole["logprobs"] == {key: [x for part in parts for x in part["logprobs"][key]] for key in whole["logprobs"]}
    assert whole["logprobs"]["text_offset"] == [0, 5, 6, 9, 9, 10, 12, 15, 17, 22]


def test_chat_logprobs_have_each_tokens_bytes(client, model):
    reply = client.chat.completions.create(model=model, messages=MESSAGES, logprobs=True, top_logprobs=3)
    scores = reply.choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores) == f"{COUNT}<eot>".encode()
    assert {(len(score.top_logprobs), score.top_logprobs[0].token == score.token) for score in scores} == {(3, True)}


def user(content, **more):
    return {"messages": [{"role": "user", "content": content} | more]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "function"}]}, "tools", "not supported"),
        ({"tool_choice": "required"}, "tool_choice", "not supported"),
        ({"best_of": 3}, "best_of", "send 1"),
        ({"suffix": "end"}, "suffix", "not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "use thinking_token_budget"),
        ({"max_token": 5}, "max_token", "not supported"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort", "not supported"),
        ({"stream_options": {"other": 1}}, "stream_options.other", "not supported"),
        ({"max_tokens": -1}, "max_tokens", "is -1"),
        ({"max_tokens": True}, "max_tokens", "whole number"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "max_completion_tokens is 2"),
        ({"max_completion_tokens": 1, "min_tokens": 2}, "min_tokens", "but max_completion_tokens is 1"),
        ({"temperature": "0"}, "temperature", "a number"),
        ({"temperature": -1}, "temperature", "is -1"),
        ({"top_p": 1e39}, "top_p", "from 0 to 1"),
        ({"stop": ["a", ""]}, "stop[1]", "empty"),
        ({"stop": ["\ud83d"]}, "stop[0]", "surrogate"),
        ({"stop": 5}, "stop", "a list"),
        ({"stop_token_ids": [2**32]}, "stop_token_ids[0]", "from 0"),
        ({"stop_patterns": ["stopping.x("]}, "stop_patterns[0]", "stopping.x("),
        ({"logit_bias": {"x": 1}}, "logit_bias", "token's id"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
        ({"n": 0}, "n", "from 1"),
        ({"n": 100, "prompt": ["a", "b"]}, "n", "limit is 128"),
        ({"logprobs": 21}, "logprobs", "to 20"),
        ({"prompt": None}, "prompt", "missing"),
        ({"prompt": ""}, "prompt", "0 tokens"),
        ({"prompt": [1, 99999]}, "prompt[1]", "99999"),
        ({"prompt": [ENDLESS, ""], "stream": True}, "prompt[1]", "0 tokens"),
        ({"prompt": [1, "a"]}, "prompt[1]", "whole number"),
        ({"thinking_token_budget": 1, "reasoning": {"max_tokens": 2}}, "thinking_token_budget", "reasoning.max_tokens"),
        ({"guided_regex": "(a"}, "guided_regex", ""),
        ({"response_format": AS_PERSON, "format": {"regex": "a"}}, "response_format", "format.regex"),
        ({"format": {"json_schema": "{}", "regex": "a"}}, "format.regex", "format.json_schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "xml"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "missing"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/absent"}}}},
            "response_format",
            "#/absent",
        ),
        ({"resume_token": "AAAA"}, "prompt", "empty"),
        ({"resume_token": "AAAA", "prompt": ""}, "resume_token", "damaged"),
        ({"resume_token": "é", "prompt": ""}, "resume_token", "base64"),
        ({"messages": []}, "messages", "is 0"),
        (user("a", role="robot"), "messages[0].role", "robot"),
        (user("a", name=1), "messages[0].name", "a string"),
        (user(0), "messages[0].content", "a string"),
        (user([{"type": "image_url"}]), "messages[0].content[0].type", "only text"),
        (user("a") | {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (user("a") | {"echo": True}, "echo", "not supported"),
        (user("a") | {"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs.enable_thinking", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_the_callers_name_for_the_field(talker, fields, param, words):
    path, body = (CHATS, fields) if "messages" in fields else (COMPLETIONS, {"prompt": ENDLESS} | fields)
    reply = ask(talker, path, body)
    error = reply.json["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", param), error
    assert param in error["message"]
    assert words in error["message"]
    talker.wait_until_idle()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not JSON"),
        (b"[]", "an object"),
        (b"{'prompt': 'a'}", "column 2"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a", "top_p": NaN}', "NaN"),
        (b"[" * 1_000_000, "nested"),
        (b'{"n": ' + b"9" * 5000 + b"}", "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(talker, body, words):
    reply = ask(talker, COMPLETIONS, body)
    assert (reply.status, words in reply.json["error"]["message"]) == (400, True), reply.body


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_people_save_it_reads_the_same(talker, encoding):
    body = json.dumps(user("é"), indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert ask(talker, CHATS, body).json["choices"][0]["message"]["content"] == COUNT


def test_other_models_routes_and_methods_get_openais_errors(client, talker):
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match="no route"):
        client.embeddings.create(model="any", input="a")
    reply = ask(talker, CHATS, method="GET")
    assert (reply.status, reply.headers["allow"]) == (405, "POST")


def test_no_value_in_any_field_is_a_fault_of_the_servers(talker):
    names = """model prompt messages max_tokens n seed stop logprobs top_logprobs echo stream_options response_format
        logit_bias temperature top_k reasoning format repetition eos_ramp eos_bias stop_token_ids resume_token best_of
        chat_template_kwargs cache_salt tools role content type text json_schema schema open regex bias
        structured_outputs guided_json guided_choice json choice land thinking_token_budget verbosity name"""
    keys = [*names.split(), "\ud800"]
    leaves = [None, True, 0, 1, -1, 0.5, 2**70, 10**400, -1e308, "", "a", "text", "user", "json_schema", "\ud800"]
    rng, statuses = random.Random(0), set()

    def value(depth):
        match rng.randrange(4 if depth else 1):
            case 2:
                return [value(depth - 1) for _ in range(rng.randrange(3))]
            case 3:
                return {rng.choice(keys): value(depth - 1) for _ in range(rng.randrange(3))}
        return rng.choice(leaves)

    for _ in range(400):
        path, body = rng.choice([(COMPLETIONS, {"prompt": "E"}), (CHATS, user("a"))])
        statuses.add(ask(talker, path, body | {rng.choice(keys): value(3)} | {"max_time_ms": 50}).status)
    assert {200, 400} <= statuses <= {200, 400, 404}
