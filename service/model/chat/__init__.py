"""Turns a chat into prompt tokens. `ChatEncoder` is the way in.

A chat template is an arbitrary Jinja program, so the only way to learn what it does is to run it:

- `program` runs the template in a sandbox.
- `habits` and `tool_habits` render small probe chats when the model loads, to learn what the template supports.
- `options`, `layout` and `listing` adapt a request's options, tool calls and tools to that.
- `prompt` renders each chat, and checks that every message and option took effect.
- `marks` and `encoder` keep a caller's text from becoming special tokens.
"""

from service.model.chat.encoder import ChatEncoder
from service.model.chat.options import ChatOptions
from service.model.chat.program import Arguments, Call, Turn
from service.model.chat.template import ChatTemplate

__all__ = ["Arguments", "Call", "ChatEncoder", "ChatOptions", "ChatTemplate", "Turn"]
