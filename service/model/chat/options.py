"""Translates a chat's options, such as `enable_thinking`, into the variables that one template reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from service.model.chat.habits import Switch
from service.model.chat.template import ChatTemplate
from stopping import Tools
from stopping.errors import Field, Phrase, excerpt, invalid

THINKING, EFFORT, KWARGS = Field("chat.enable_thinking"), Field("chat.reasoning_effort"), Field("chat.template_kwargs")
# Any other effort is treated as untrusted text.
_USUAL_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SERVERS_OWN = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_ZERO_BUDGET = Phrase("set ", Field("reasoning.max_tokens"), " to 0")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The fields of the proto's `Chat`, with their defaults filled in."""

    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Tools | None = None
    # The syntax for calls that the template cannot write itself. If empty, the template's own is used.
    tool_syntax: str = ""


@dataclass(frozen=True)
class Setting:
    """One option, as the template gets it."""

    field: Field
    # None for a word that goes at the end of the user's last message.
    variable: str | None
    value: Any
    # A value that must give a different prompt, or the option has had no effect. If None, any other value is tried.
    opposite: Any = None
    is_callers_text: bool = False


def kwarg_field(name: str) -> Field:
    return Field(f"{KWARGS}.{name if len(name) <= 60 and name.isprintable() else excerpt(name)}")


def read_settings(options: ChatOptions, template: ChatTemplate) -> tuple[list[Setting], list[Phrase]]:
    """What to tell the template, and a warning for each option that it has no use for. Raises `InvalidRequest`."""
    settings = [_read_kwarg(name, value, template) for name, value in options.template_kwargs.items()]
    habits, effort, thinks = template.habits, options.reasoning_effort, options.enable_thinking
    warnings: list[Phrase] = []
    if effort == "none" and thinks:
        raise invalid(EFFORT, " is 'none' but ", THINKING, " is true: drop one")
    if effort == "none" and not habits.switch:
        way_out = Phrase(": to rule out a trace, ", _ZERO_BUDGET) if template.markers else ""
        warnings.append(
            Phrase(EFFORT, " is 'none', but this model's chat template cannot switch thinking off", way_out)
        )
    elif effort not in ("", "none") and not habits.effort_name:
        warnings.append(Phrase(EFFORT, " has no effect: this model's chat template does not take it"))
    if effort and habits.effort_name and not (effort == "none" and habits.switch):
        _add(settings, Setting(EFFORT, habits.effort_name, effort, is_callers_text=effort not in _USUAL_EFFORTS))

    if habits.switch:
        if thinks is not None or effort == "none":
            _switch(settings, habits.switch, bool(thinks), EFFORT if thinks is None else THINKING)
    elif thinks is not None:
        if "enable_thinking" in template.program.variables:
            # No probe has shown it to work, but this chat may.
            settings.append(Setting(THINKING, "enable_thinking", thinks, not thinks))
        elif thinks or template.markers:
            way_out = "" if thinks else Phrase(", and ", _ZERO_BUDGET)
            raise invalid(THINKING, ": this model's chat template has no such switch: leave it out", way_out)
        else:
            warnings.append(Phrase(THINKING, " has no effect: this model's chat template has no such switch"))
    return settings, warnings


def _read_kwarg(name: str, value: Any, template: ChatTemplate) -> Setting:
    if name in _SERVERS_OWN or name in template.program.builtins:
        raise invalid(kwarg_field(name), " is a name that the server itself gives the chat template: leave it out")
    if name not in template.program.variables:
        raise invalid(kwarg_field(name), " is not read by this model's chat template: leave it out")
    return Setting(kwarg_field(name), name, value, is_callers_text=True)


def _switch(settings: list[Setting], switch: Switch, on: bool, field: Field) -> None:
    # If the caller has set the same variable to a budget or an effort, that already means "on", so keep it.
    if on and any(other.variable == switch.variable and other.value != switch.off for other in settings):
        return
    value, opposite = (switch.on, switch.off) if on else (switch.off, switch.on)
    _add(settings, Setting(field, switch.variable, value, opposite))


def _add(settings: list[Setting], new: Setting) -> None:
    other = next((other for other in settings if other.variable == new.variable), None)
    if other is None:
        settings.append(new)
    elif other.value != new.value:
        raise invalid(new.field, " disagrees with ", other.field, ": drop one")
