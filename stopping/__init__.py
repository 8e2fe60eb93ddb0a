"""The rules by which a generation ends, as a library. It does no I/O, reads no clock and does not import torch.

A `Generation` takes tokens, and returns the text that is safe to show and, at the end, the finish reason.
docs/stopping.md has the rules and defines the terms. docs/library.md describes the names below, which are the public
ones. The modules that they come from are not public.
"""

from stopping.adapter import TransformersAdapter
from stopping.errors import InvalidRequest
from stopping.events import Constraint, CutCall, Finish, Progress, Reason, Snapshot, ToolCall
from stopping.formats import Format
from stopping.generation import Generation
from stopping.request import EosRamp, Model, Reasoning, Repetition, Rules, Steer
from stopping.text.vocabulary import Vocabulary
from stopping.tools import Tool, Tools

__all__ = [
    "Constraint",
    "CutCall",
    "EosRamp",
    "Finish",
    "Format",
    "Generation",
    "InvalidRequest",
    "Model",
    "Progress",
    "Reason",
    "Reasoning",
    "Repetition",
    "Rules",
    "Snapshot",
    "Steer",
    "Tool",
    "ToolCall",
    "Tools",
    "TransformersAdapter",
    "Vocabulary",
]
