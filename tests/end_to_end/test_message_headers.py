"""Models that write headers around their trace. The server is told nothing but the checkpoint."""

import pytest

from tests.end_to_end.calls import generate
from tests.running import serving
from tests.scripted import tape
from tests.stopping.segments.families import GEMMA, GPT_OSS, SOLAR, pieces

KINDS = {"gpt-oss": GPT_OSS, "gemma": GEMMA, "solar": SOLAR}
ROOM = 40


def template(kind):
    """An assistant's turn is written as the model says it, so its last token is an end token."""
    turn = kind.saying("{{ m.thinking }}", "{{ m.content }}") + ("" if kind.ends else "<eot>")
    messages = f"{{% if m.role == 'user' %}}<user>{{{{ m.content }}}}{{% else %}}{kind.prompt}{turn}{{% endif %}}"
    return (
        f"{{% for m in messages %}}{messages}{{% endfor %}}{{% if add_generation_prompt %}}{kind.prompt} {{% endif %}}"
    )


@pytest.fixture(
    scope="module", params=["solar", *(pytest.param(k, marks=pytest.mark.slow) for k in ("gpt-oss", "gemma"))]
)
def ask(request, tmp_path_factory):
    kind, folder = KINDS[request.param], tmp_path_factory.mktemp("headers")
    script = pieces(kind.saying("Easy sum.", "42"))
    markup = [piece for piece in (*script, *pieces(kind.prompt)) if piece.startswith(b"<")]
    dialect = tape.Dialect(template(kind), tuple(dict.fromkeys([*tape.SPECIAL_TOKENS, *markup])))
    start = tape.build(folder, [[b"x"] * ROOM, script, [b"x"] * ROOM], "byte-level", dialect).starts[1]
    with serving(folder, "--threads", 1, "--run-ahead", "on") as server:

        def chat(length):
            return {"messages": [{"role": "user", "content": "x" * length}]}

        shortest = generate(server, chat=chat(1), stopping={"max_tokens": 0}).started.prompt_tokens
        yield lambda **fields: generate(
            server, **({} if "resume_token" in fields else {"chat": chat(1 + start - shortest)}), **fields
        )


@pytest.mark.parametrize("fields", [{}, {"format": {"regex": "[0-9]+"}}, {"reasoning": {"answer_reserve": 2}}], ids=str)
def test_trace_and_answer_are_clean(ask, fields):
    reply = ask(**fields)
    assert (reply.reasoning, reply.text, reply.reason, reply.finish.reasoning_cut) == ("Easy sum.", "42", "EOS", False)


def test_a_budget_feeds_the_answers_header(ask):
    reply = ask(reasoning={"max_tokens": 3})
    assert (reply.reasoning, reply.text, reply.finish.reasoning_cut) == ("Easy sum.", "42", True)


def test_a_resume_may_fall_anywhere_in_a_header(ask):
    for cut in range(1, len(ask().tokens)):
        first = ask(stopping={"max_tokens": cut}, resumable=True)
        second = ask(resume_token=first.finish.resume_token)
        assert (first.reasoning + second.reasoning, first.text + second.text) == ("Easy sum.", "42")
