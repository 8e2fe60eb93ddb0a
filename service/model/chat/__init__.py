"""From a chat to a prompt's tokens.

A chat template is somebody else's program. All that is known about one comes from running it: `habits` does so with
probes when the model loads, and `prompt` does so for each chat, to see that every message and option took effect.
`tool_habits` and `tool_chats` do the same for tools, calls and results, which `layout` arranges for the template.
"""

from service.model.chat.encoder import ChatEncoder
from service.model.chat.options import ChatOptions
from service.model.chat.program import Arguments, Call, Turn
from service.model.chat.template import ChatTemplate

__all__ = ["Arguments", "Call", "ChatEncoder", "ChatOptions", "ChatTemplate", "Turn"]
