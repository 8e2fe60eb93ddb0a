"""The rules of docs/tools.md, one example each."""

import json
import re
from dataclasses import replace

import pytest

from stopping import CutCall, Format, Reason, Reasoning, Repetition, Steer, Tool
from tests.stopping.playing import drive, ids
from tests.stopping.tools.calling import HARMONY, THINK, Script, bytewise, hermes, made, play

OSLO, ROME = hermes(city="Oslo"), hermes(city="Rome")
IN_OSLO, IN_ROME = ("wx", {"city": "Oslo"}), ("wx", {"city": "Rome"})
OBJECT = Format("json_schema", '{"type": "object"}')
LLAMA = '{"name": "wx", "parameters": {"city": "Oslo"}}'
TO_WX = '<|channel|>commentary to=functions.wx<|message|>{"city": "Oslo"}'


def whole(data):
    return [data]


def xml(**arguments):
    written = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=wx>\n{written}</function>\n</tool_call>"


def test_text_around_calls_is_the_answer_and_each_call_knows_its_place():
    played = play(f"One. {OSLO}\n{ROME} Two.")
    assert (played.text, made(played)) == ("One.  Two.", [IN_OSLO, IN_ROME])
    assert [(call.index, call.text_offset) for call in played.calls] == [(0, 5), (1, 5)]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in played.calls)


def test_white_space_that_only_parts_calls_is_no_text():
    assert play(f"\n\n{OSLO}\n{ROME}\n").text == ""
    assert play("\n\n").text == play("\n\nx", max_tokens=1).text == "\n\n"


def test_ids_differ_with_the_prompt():
    assert play(OSLO, prompt="a").calls[0].id != play(OSLO, prompt="b").calls[0].id


def test_a_call_is_released_by_the_token_that_closes_it():
    script = Script(OSLO)
    generation, tokens = script.begin(), ids(script.model, script.pieces)
    assert generation.advance(tokens[:-1]).tool_calls == ()
    [call] = generation.advance(tokens[-1:]).tool_calls
    assert call.arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("said", "cut"),
    [
        (OSLO[:-1], CutCall(name="wx", text=OSLO[:-1])),
        (OSLO[:22], CutCall(name="", text=OSLO[:22])),
        ("<tool", CutCall(name="", text="<tool")),
        ("", None),
    ],
)
def test_a_cut_call_is_in_the_finish_alone(said, cut):
    said = f"Hi {ROME}\n{said}"
    played = play(said + "x", cut=bytewise, max_tokens=len(said))
    assert (played.text, made(played), played.finish.cut_call) == ("Hi ", [IN_ROME], cut)
    assert played.finish.reason is Reason.MAX_TOKENS
    assert not played.finish.landed


def test_half_of_a_sections_close_is_no_cut_call():
    said = '<tool_call>[{"name": "wx_time", "arguments": {}}]</tool'
    played = play(said, "json-array", bytewise, max_tokens=len(said))
    assert (made(played), played.finish.cut_call, played.text) == ([("wx_time", {})], None, "")


@pytest.mark.parametrize("ending", [Reason.TIME, Reason.CANCELLED, Reason.SHUTDOWN])
def test_any_other_truncation_withholds_the_call_too(ending):
    played = play("Yes. " + OSLO, events={12: ending}, land_on_time=True)
    assert (played.text + played.finish.held_text, played.calls) == ("Yes. ", ())
    assert played.finish.cut_call.text.startswith("<tool_call>")


def test_a_call_is_not_landed_when_time_runs_out():
    script = Script("Yes. Now " + OSLO)
    generation = script.begin(land_on_time=True)
    before = generation.advance(ids(script.model, script.pieces[:12]))
    last = generation.time_allows(0)
    assert (before.text + last.text, last.finish.reason, last.finish.landed) == ("Yes. Now ", Reason.TIME, False)
    assert last.finish.cut_call


def test_a_loop_within_a_call_cuts_it():
    played = play(hermes(city="a" * 40), cut=bytewise, repetition=Repetition(max_period=1, repeats=20))
    assert (played.finish.reason, played.calls, played.finish.cut_call.name) == (Reason.REPETITION, (), "wx")


def test_held_text_that_opened_no_call_is_text_at_a_complete_ending():
    played = play("a <tool_c", cut=bytewise)
    assert (played.text, played.finish.cut_call, played.shown[-2]) == ("a <tool_c", None, "a ")


def test_an_end_token_is_masked_inside_a_call():
    played = play(OSLO.replace("Oslo", "Os<eot>lo"))
    assert made(played) == [("wx", {"city": "Os~lo"})]


def test_only_a_declared_name_can_be_called():
    assert made(play(hermes("wy"), cut=bytewise)) == [("wx", {})]


def test_a_token_that_opens_a_call_and_breaks_it_is_chosen_again():
    script = Script("<tool_call>oops", cut=whole)
    played = script.play()
    assert (played.text, played.finish.overruled_tokens) == ("~", 1)


@pytest.mark.parametrize(
    ("options", "strict", "values"),
    [({}, False, "xx"), ({}, True, "~x"), ({"enforce": True}, False, "~~"), ({"choice": "required"}, False, "~~")],
)
def test_arguments_are_the_models_own_unless_they_are_enforced(options, strict, values):
    schema = '{"properties": {"n": {"const": "~"}}}'
    tools = [Tool("a", schema, strict=strict), Tool("b", schema)]
    played = play(hermes("a", n="x") + hermes("b", n="x"), cut=bytewise, tools=tools, **options)
    assert made(played) == [("a", {"n": values[0]}), ("b", {"n": values[1]})]


def test_stops_do_not_apply_inside_a_call_or_across_one():
    played = play(f"a{OSLO}b Oslo c", stop_strings=["Oslo", "ab", "</tool_call>"], stop_patterns=["ci.y"])
    assert (played.text, made(played), played.finish.matched_text) == ("ab ", [IN_OSLO], "Oslo")


@pytest.mark.parametrize("include_stop", [False, True])
def test_a_stop_before_a_call_in_the_same_token_leaves_no_call(include_stop):
    played = play(f"{ROME}END{OSLO}", cut=whole, stop_strings=["END"], include_stop=include_stop, parallel=True)
    assert (played.text, made(played), played.finish.reason) == ("END" * include_stop, [IN_ROME], Reason.STOP_STRING)


def test_a_stop_token_ends_nothing_inside_a_call_unless_it_closes_it():
    script = Script(OSLO + ROME)
    played = script.play(stop_token_ids=ids(script.model, [b"Oslo", b"</tool_call>"]), include_stop=True)
    assert (made(played), played.text, played.finish.reason) == ([IN_OSLO], "", Reason.STOP_TOKEN)


def test_without_parallel_calls_the_first_close_is_the_last_token():
    script = Script(f"{OSLO}\n{ROME}")
    played = script.play(parallel=False, min_tokens=99)
    assert (made(played), played.finish.reason, played.finish.truncated) == ([IN_OSLO], Reason.TOOL_CALL, False)
    assert played.tokens == ids(script.model, Script(OSLO).pieces)


def test_wrapping_up_lets_the_open_call_finish_and_begins_no_other():
    played = play(OSLO + ROME, events={5: Steer(wrap_up=True)})
    assert (made(played), played.finish.reason, played.finish.cut_call) == ([IN_OSLO], Reason.CANCELLED, None)


@pytest.mark.parametrize(
    ("syntax", "said"), [("hermes", OSLO), ("llama3", LLAMA), ("mistral", "[TOOL_CALLS]wx[ARGS]{}")]
)
def test_with_no_choice_no_call_opens(syntax, said):
    played = play(said, syntax, choice="none")
    assert played.calls == ()
    assert played.finish.overruled_tokens == 1
    assert "~" in played.text


def test_a_required_call_allows_no_text_before_it_and_only_the_tools_named():
    played = play("I would rather not.", cut=bytewise, choice="required", max_tokens=60)
    assert (played.text, played.finish.cut_call.text[:11]) == ("", "<tool_call>")
    played = play(hermes("wx") + " " * 99, cut=bytewise, choice="required", only=["wx_time"], max_tokens=40)
    assert '"wx_time"' in played.finish.cut_call.text


def test_prose_after_required_calls_ends_the_output_and_is_not_kept():
    played = play(f"{OSLO}\n{ROME} Now, let me explain.", choice="required")
    assert (played.text, made(played), played.finish.reason) == ("", [IN_OSLO, IN_ROME], Reason.TOOL_CALL)


def test_an_empty_list_is_no_call_and_will_not_do_for_a_required_one():
    said = "<tool_call>[]</tool_call>"
    assert (play(said, "json-array").calls, play(said, "json-array").text) == ((), "")
    assert "]" not in play(said, "json-array", choice="required", max_tokens=4).finish.cut_call.text


def test_a_trace_leaves_room_for_the_shortest_required_call():
    script = Script("<think>" + "a" * 99, cut=bytewise)
    shortest = len(hermes(city=""))
    played = script.play(choice="required", only=["wx"], reasoning=THINK, max_tokens=shortest + 25)
    assert played.finish.reasoning_cut
    assert played.reasoning_text == "a" * (25 - len("<think></think>"))
    barred = script.play(choice="required", only=["wx"], reasoning=THINK, max_tokens=shortest + 5)
    assert barred.reasoning_text == ""
    assert barred.finish.cut_call.text.startswith("<tool_call>")


def test_a_budget_too_small_for_a_required_call_gets_a_warning():
    [warning] = Script("").begin(choice="required", max_tokens=5).warnings
    assert "tools.choice requires a call" in warning
    assert "limit is 5" in warning


def test_an_end_token_cannot_end_the_trace_before_a_required_call():
    played = play(f"<think>a<eot>b</think>{OSLO}", choice="required", reasoning=THINK)
    assert (played.reasoning_text, made(played), played.finish.reasoning_open) == ("a~b", [IN_OSLO], False)


def test_a_cut_trace_is_followed_by_the_required_call_and_not_by_an_answers_header():
    reasoning = Reasoning(open=HARMONY.open, close=HARMONY.close, max_tokens=1)
    script = Script(f"{HARMONY.open}a b<|start|>assistant{TO_WX}", "gpt-oss", markers=HARMONY.close)
    played = script.play(choice="required", reasoning=reasoning)
    assert (played.reasoning_text, made(played), played.finish.reasoning_cut) == ("a", [IN_OSLO], True)


def test_a_call_that_is_rehearsed_in_a_trace_is_trace():
    played = play(f"<think>{ROME} no {ROME}</think>{OSLO}", reasoning=THINK)
    assert (played.reasoning_text, made(played)) == (f"{ROME} no {ROME}", [IN_OSLO])


@pytest.mark.parametrize("cut", [bytewise, whole])
def test_calls_that_end_an_unclosed_trace_are_made_only_if_the_model_ends_its_turn(cut):
    script = Script(f"<think>{ROME} so\n{OSLO}\n{ROME}\n", cut=cut)
    played = script.play(reasoning=THINK)
    assert (played.reasoning_text, made(played)) == (f"{ROME} so\n", [IN_OSLO, IN_ROME])
    assert not played.finish.reasoning_open
    truncated = script.play(reasoning=THINK, max_tokens=len(script.pieces))
    assert (truncated.calls, truncated.reasoning_text) == ((), f"{ROME} so\n{OSLO}\n{ROME}\n")
    first = script.play(reasoning=THINK, max_tokens=len(script.pieces), resumable=True)
    rest = drive(script.begin(first.finish.snapshot, reasoning=THINK), lambda *_: 0)
    assert (first.reasoning_text + rest.reasoning_text, rest.calls) == (played.reasoning_text, played.calls)
    for said in (f"<think>{OSLO} or not", f"<think>{OSLO}\n<tool_call>"):
        assert play(said, cut=cut, reasoning=THINK).calls == ()


@pytest.mark.parametrize("reasoning", [None, THINK])
@pytest.mark.parametrize(
    ("syntax", "said", "text", "calls"),
    [
        ("hermes", OSLO + " And so", "", [IN_OSLO]),
        ("hermes", '{"a": "<tool_call>"}', '{"a": "<tool_call>"}', []),
        ("llama3", LLAMA, "", [IN_OSLO]),
        ("llama3", '{"name": "wx", "age": 3}', '{"name": "wx", "age": 3}', []),
    ],
)
def test_with_a_format_the_answer_is_calls_or_a_document(reasoning, syntax, said, text, calls):
    played = play(said, syntax, format=OBJECT, reasoning=reasoning)
    assert (played.text, made(played), played.finish.truncated) == (text, calls, False)


def test_under_a_format_a_document_lands_and_a_call_does_not():
    document = play('{"a": "long long long long"}', format=OBJECT, max_tokens=10)
    assert document.finish.landed
    assert json.loads(document.text)
    call = play(LLAMA, "llama3", format=OBJECT, max_tokens=22)
    assert (call.text, call.calls, call.finish.landed, call.finish.cut_call.name) == ("", (), False, "wx")


def test_json_that_calls_no_declared_tool_is_text_where_calls_have_no_marker():
    for said in ('{"name": "Ann", "parameters": {}}', '{"name": "wx"}', f"Like so: {LLAMA}"):
        assert (play(said, "llama3").text, play(said, "llama3").calls) == (said, ())


def test_a_message_to_a_function_is_a_call_and_commentary_is_the_answer():
    said = f"{HARMONY.open}Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    played = play(said + TO_WX, "gpt-oss", reasoning=HARMONY)
    assert (played.reasoning_text, played.text, made(played)) == ("Hm.", "Wait.", [IN_OSLO])


def test_a_special_marker_spelled_in_ordinary_tokens_is_text():
    played = play("[TOOL_¦CALLS]wx[AR¦GS]{}", "mistral", markers="[TOOL_CALLS][ARGS]")
    assert (played.text, played.calls) == ("[TOOL_CALLS]wx[ARGS]{}", ())
    played = play('<|tool_call>call:wx{city:<|"|>a<|"¦|>b<tool_call|><|"|>}<tool_call|>', "gemma4")
    assert made(played) == [("wx", {"city": 'a<|"|>b<tool_call|>'})]


@pytest.mark.parametrize("enforce", [False, True])
@pytest.mark.parametrize(
    ("written", "read"),
    [
        ({"city": "007", "days": "7"}, {"city": "007", "days": 7}),
        ({"city": "true", "wind": "True"}, {"city": "true", "wind": True}),
        ({"city": '{"a": 1}', "extra": '{"a": 1}'}, {"city": '{"a": 1}', "extra": {"a": 1}}),
        ({"city": "\n  a \n"}, {"city": "\n  a \n"}),
        ({"city": "<parameter>1</parameter>\n</parameters>"}, {"city": "<parameter>1</parameter>\n</parameters>"}),
    ],
)
def test_in_markup_a_values_type_comes_from_the_schema(enforce, written, read):
    assert made(play(xml(**written), "qwen-xml", enforce=enforce)) == [("wx", read)]


def test_a_line_that_opens_an_awaited_argument_closes_the_one_before():
    assert made(play(xml(city="Oslo\n<parameter=days>\n2"), "qwen-xml")) == [("wx", {"city": "Oslo", "days": 2})]
    for text in ("Oslo\n<parameter=city>\n2", "Oslo\n<parameter=other>\n2", "Oslo <parameter=days>\n2"):
        assert made(play(xml(city=text), "qwen-xml")) == [("wx", {"city": text})]


def test_in_markup_a_value_of_the_wrong_type_stays_as_it_was_written():
    assert made(play(xml(days="soon", other="[1]"), "qwen-xml")) == [("wx", {"days": "soon", "other": [1]})]


def test_in_markup_an_enforced_call_cannot_close_without_a_required_argument():
    played = play(xml(), "qwen-xml", bytewise, enforce=True, max_tokens=len(xml()))
    assert played.calls == ()
    assert "<parameter=city" in played.finish.cut_call.text


def test_a_call_to_a_function_is_not_taken_for_a_trace_that_would_eat_the_reserve():
    reasoning = replace(HARMONY, answer_reserve=30)
    played = play(f"{HARMONY.open}Hm.<|end|><|start|>assistant{TO_WX}", "gpt-oss", reasoning=reasoning, max_tokens=50)
    assert (made(played), played.text) == ([IN_OSLO], "")


def test_a_model_whose_trace_was_cut_may_call_but_cannot_go_on_thinking():
    start, reasoning = f"{HARMONY.open}a b<|start|>assistant", replace(HARMONY, max_tokens=1)
    assert made(play(start + TO_WX, "gpt-oss", markers=HARMONY.close, reasoning=reasoning)) == [IN_OSLO]
    script = Script(start + HARMONY.open + "x " * 20, "gpt-oss", markers=HARMONY.close)
    played = script.play(reasoning=reasoning)
    assert (played.reasoning_text.strip(), played.text.split()[-1]) == ("a", "x")


def test_arguments_may_come_before_the_name_only_if_that_leaves_every_name_open():
    said = '<tool_call>{"arguments": {"path": "/a"}, "name": "read"}</tool_call>'
    assert made(play(said, tools=[Tool("rm"), Tool("read")])) == [("read", {"path": "/a"})]
    played = play(said, cut=bytewise, tools=[Tool("rm"), Tool("read", strict=True)], max_tokens=20)
    assert played.finish.cut_call.text.startswith('<tool_call>{"name"')


@pytest.mark.parametrize("format", [OBJECT, Format("regex", ".{12,13}")])
def test_a_document_follows_an_empty_list_of_calls(format):
    played = play('<tool_call>[]</tool_call>{"a": "hello"}', "json-array", bytewise, format=format)
    assert played.text == '{"a": "hello"}'[: 14 if format is OBJECT else 13]


def test_time_ends_a_trace_before_a_required_call_even_beside_a_format():
    script = Script("<think>a b")
    generation = script.begin(choice="required", format=OBJECT, reasoning=THINK, land_on_time=True)
    generation.advance(ids(script.model, script.pieces))
    assert generation.time_allows(0).finish.reason is Reason.TIME


def test_text_that_was_held_for_a_trace_cannot_carry_a_call_past_its_checks():
    assert play("<" + OSLO, reasoning=THINK, choice="none").calls == ()
    assert play("Hi <tool_call>oops", cut=whole, reasoning=THINK).text == "~"


def test_a_call_that_closes_with_its_last_value_open_does_not_swallow_the_next():
    said = xml(city="Oslo").replace("</parameter>\n", "") + "\n" + xml(city="Rome")
    assert made(play(said, "qwen-xml")) == [IN_OSLO, IN_ROME]


def test_a_marker_within_the_quotes_of_a_json_value_is_text():
    value = {"a": "x</arg_value></tool_call>y"}
    played = play(f"<tool_call>wx<arg_key>extra</arg_key><arg_value>{json.dumps(value)}</arg_value></tool_call>", "glm")
    assert (made(played), played.text) == ([("wx", {"extra": value})], "")


def test_min_tokens_cannot_keep_a_call_from_closing():
    script = Script("<|tool_call>call:wx_time{}<tool_call|> a b c", "gemma4")
    played = script.play(stop_token_ids=ids(script.model, [b"<tool_call|>"]), min_tokens=8)
    assert (made(played), played.text) == ([("wx_time", {})], " a b c")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_stop_that_spells_a_special_token_works_right_after_a_call(choice):
    played = play(f"{OSLO}<|result|>\n{ROME}", stop_strings=["<|result|>"], choice=choice)
    assert (made(played), played.finish.reason) == ([IN_OSLO], Reason.STOP_STRING)


def test_a_marker_that_a_trace_only_mentions_hides_no_call_in_the_same_token():
    script = Script("I use the <tool_call> tag.\n" + OSLO, cut=lambda data: [data[:21], data[21:]], prompt="<think>")
    assert made(script.play(reasoning=THINK)) == [IN_OSLO]


def test_pythons_escapes_keep_their_meaning():
    assert made(play(r"""[wx(city='\d\x41\'\n\/')]""", "llama4")) == [("wx", {"city": "\\dA'\n\\/"})]


def test_a_valid_token_that_json_would_escape_is_allowed_in_a_patterned_string():
    words = [f"w{number}".encode() for number in range(1600)]
    tool = Tool("wx", '{"properties": {"city": {"type": "string", "pattern": "^[^/]+$"}}}')
    script = Script(
        xml(city='a "b" c') + " ".join(map(bytes.decode, words)), "qwen-xml", re.compile(rb' "|\s|[^\s"]+|"').findall
    )
    assert made(script.play(tools=[tool], choice="required")) == [("wx", {"city": 'a "b" c'})]


def test_a_call_that_lacks_a_required_argument_cannot_begin_to_close_after_a_word_of_pythons():
    played = play("<function=wx><parameter=wind>True\n</function>", "seed", choice="required", max_tokens=12)
    assert played.finish.cut_call.text.startswith("<function=wx><parameter=wind>True<")


def test_a_draft_stops_before_the_token_that_closes_a_call_so_that_no_row_follows_the_last():
    script = Script('<tool_call>[{"name": "wx", "arguments": {}}, {"name": "wx"', "json-array", bytewise)
    tokens, opened = ids(script.model, script.pieces), len('<tool_call>[{"name": "wx", "arguments": ')
    generation = script.begin(parallel=False)
    generation.advance(tokens[:opened])
    assert generation.look_ahead(tokens[opened:], 8)[0] == tokens[opened : opened + len("{}")]
