"""An option changes the prompt as the template means it to, or is refused, or is warned of."""

import pytest

from tests.service.model.chat.chats import Chats, refusal, turns_template

THINKING, EFFORT = "chat.enable_thinking", "chat.reasoning_effort"
ON, OFF = "<user>U<end><assistant><think>", "<user>U<end><assistant><think></think>"
ALWAYS_THINKS = turns_template(opening="<assistant><think>")
WRITES_EFFORT = "{{ reasoning_effort | default('medium') }}" + ALWAYS_THINKS


def switched(off_if, **parts):
    return turns_template(opening="<assistant><think>{% if " + off_if + " %}</think>{% endif %}", **parts)


SWITCHES = [
    switched("enable_thinking is false"),
    switched("not thinking", before="{# enable_thinking #}"),
    switched("not thinking", before="{% set unused = enable_thinking %}"),
    switched("reasoning is false"),
    switched("thinking_mode == 'disabled'"),
    switched("thinking_budget == 0"),
    switched("reasoning_effort == 'no_think'"),
    switched("reasoning_effort in ['minimal', 'low']"),
    switched(
        "'/no_think' in messages[-1].content", turn="{{ m.content.replace('/no_think', '').replace('/think', '') }}"
    ),
]


@pytest.mark.parametrize("source", SWITCHES)
def test_thinking_is_switched_by_whatever_name_the_template_has_for_it(source):
    chats = Chats(source)
    assert (chats.text("U", enable_thinking=True), chats.text("U", enable_thinking=False)) == (ON, OFF)
    assert chats.text("U", reasoning_effort="none") == chats.text("U", reasoning_effort="none", enable_thinking=False)
    assert chats.text("U", reasoning_effort="none") == OFF
    assert refusal(chats.write, "U", reasoning_effort="none", enable_thinking=True).field == EFFORT


@pytest.mark.parametrize("before", ["", "{# enable_thinking #}", "{% set ns = namespace(enable_thinking=true) %}"])
def test_a_switch_that_the_template_lacks_is_refused_or_warned_of(before):
    thinker, plain = Chats(before + ALWAYS_THINKS), Chats(before + turns_template())
    for chats, value in ((thinker, True), (thinker, False), (plain, True)):
        assert refusal(chats.write, "U", enable_thinking=value).field == THINKING
    assert plain.warned("U", enable_thinking=False) == [THINKING]


def test_a_switch_that_does_nothing_in_this_chat_is_warned_of():
    assert Chats("{% set unused = enable_thinking %}" + ALWAYS_THINKS).warned("U", enable_thinking=False) == [THINKING]
    overruled = Chats(switched("enable_thinking is false or 'quick' in messages[0].content"))
    assert overruled.warned("quick", enable_thinking=True) == [THINKING]


def test_a_kwarg_may_say_more_than_the_switch_but_not_the_opposite():
    chats = Chats(switched("thinking_budget == 0", before="{{ thinking_budget }}"))
    assert chats.text("U", enable_thinking=True, template_kwargs={"thinking_budget": 512}) == "512" + ON
    for thinks, budget in ((True, 0), (False, 512)):
        error = refusal(chats.write, "U", enable_thinking=thinks, template_kwargs={"thinking_budget": budget})
        assert "chat.enable_thinking disagrees with chat.template_kwargs.thinking_budget" in str(error)


@pytest.mark.parametrize("name", ["reasoning_effort", "thinking_effort"])
@pytest.mark.parametrize("effort", ["low", "medium", "deep"])
def test_an_effort_goes_to_a_template_that_takes_it(name, effort):
    assert Chats(WRITES_EFFORT.replace("reasoning_effort", name)).text("U", reasoning_effort=effort) == effort + ON


@pytest.mark.parametrize(
    ("source", "effort", "prompt"),
    [
        (ALWAYS_THINKS, "high", ON),
        (ALWAYS_THINKS, "none", ON),
        (SWITCHES[0], "low", ON),
        (WRITES_EFFORT, "none", "none" + ON),
        ("{{ 'Try hard.' if reasoning_effort == 'max' }}" + ALWAYS_THINKS, "low", ON),
        ("{{ raise_exception('no') if reasoning_effort == 'medium' }}" + ALWAYS_THINKS, "medium", ON),
    ],
)
def test_an_effort_that_cannot_be_honoured_gets_one_warning(source, effort, prompt):
    chats = Chats(source)
    assert chats.warned("U", reasoning_effort=effort) == [EFFORT]
    assert chats.write("U", reasoning_effort=effort).text == prompt


def test_a_kwarg_that_the_template_reads_reaches_it():
    before = "{{ day | default('Monday') }}{{ '!' if loud }}{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    chats = Chats(turns_template(before=before))
    kwargs = {"day": "Friday", "loud": True, "documents": [{"text": "a"}, {"text": "b"}]}
    assert chats.text("U", template_kwargs=kwargs).startswith("Friday!ab<user>")
    # A default is no mistake.
    assert chats.text("U", template_kwargs={"day": "Monday", "loud": False}).startswith("Monday<user>")


def test_a_template_that_needs_a_kwarg_works_once_it_has_it():
    chats = Chats(turns_template(before="{{ 'Today is ' + day }}"))
    assert "'day' is undefined" in str(refusal(chats.write, "U"))
    assert chats.text("U", template_kwargs={"day": "Friday"}).startswith("Today is Friday<user>U")


@pytest.mark.parametrize(
    "name", ["typo", "m", "messages", "tools", "bos_token", "pad_token", "raise_exception", "range"]
)
def test_a_kwarg_that_is_not_the_templates_to_read_is_refused(name):
    chats = Chats(turns_template(before="{# typo #}{{ bos_token }}{{ pad_token }}{{ tools }}{{ range(0) }}"))
    assert refusal(chats.write, "U", template_kwargs={name: "x"}).field == f"chat.template_kwargs.{name}"


def test_a_kwarg_that_the_template_overwrites_is_warned_of():
    chats = Chats(turns_template(before="{% if messages %}{% set day = 'Monday' %}{% endif %}{{ day }}"))
    assert chats.warned("U", template_kwargs={"day": "Friday"}) == ["chat.template_kwargs.day"]


def test_a_value_that_the_template_fails_on_is_named():
    chats = Chats(turns_template(before="{{ day }}{{ '-' * (width or 0) }}{{ raise_exception(mood) if mood }}"))
    error = refusal(chats.write, "U", template_kwargs={"day": "x", "mood": "not </s>"})
    assert str(error) == "chat.template_kwargs.mood: the model's chat template refuses it: not </s>"
    assert refusal(chats.write, "U", template_kwargs={"width": 10**12}).field == "chat.template_kwargs.width"


@pytest.mark.parametrize(
    ("source", "markers"),
    [
        (turns_template(before="{# <think> and </think> #}{% set unused = '<think>' %}"), None),
        (turns_template(opening="{{ '<thi' + 'nk>' }}"), ("<think>", "</think>")),
        (turns_template(opening="{{ '[THINK]' if thinking }}"), ("[THINK]", "[/THINK]")),
        (turns_template("{{ m.content.split('</seed:think>')[-1] }}"), ("<seed:think>", "</seed:think>")),
        (turns_template("{{ m.content[0].text.split('</think>')[-1] }}"), ("<think>", "</think>")),
        (
            turns_template("{{ '<thinking>' + m.reasoning_content if m.reasoning_content }}"),
            ("<thinking>", "</thinking>"),
        ),
    ],
)
def test_markers_are_those_that_the_template_writes_or_cuts_at(source, markers):
    assert Chats(source).template.markers == markers
