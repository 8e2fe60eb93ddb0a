"""How a generation ends. Tokens in; safe text and a verdict out. No I/O, no clock, no torch.

The names below are the public ones, and docs/library.md describes them. Their modules are not public.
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
