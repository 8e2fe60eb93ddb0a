"""The request for each prompt of a trial."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from service.commands.calibrate.trials import TrialFailed
from service.commands.prompts import Prompt
from service.commands.prompts.starts import RowStarts
from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb

# The settings that a trial cannot take from a row, and why.
_SET_ASIDE = {
    "max_tokens": "the trial measures the length that each answer needs, up to --max-tokens",
    "ignore_eos": "it leaves no natural length to measure",
    "eos_bias": "the trial has one bias for all prompts, which --eos-bias sets",
}
_SET_ASIDE_IN_A_COMPARISON = dict.fromkeys(("max_time_ms", "land_on_time"), "it would compare the servers' speeds")


def trial_starts(
    client: Client, model: pb.DescribeResponse, prompts: Sequence[Prompt], flags: argparse.Namespace, cap: int
) -> tuple[list[pb.Start], list[str]]:
    """A `Start` for each prompt, and the warnings about the rows, each once. Raises `TrialFailed`."""
    set_aside = _SET_ASIDE | (_SET_ASIDE_IN_A_COMPARISON if flags.against else {})
    # Without these two flags, any such value in a `Start` is the row's.
    rows = RowStarts(client, model, argparse.Namespace(**vars(flags) | {"max_tokens": None, "eos_bias": None}))
    starts, warnings = [], dict[str, None]()
    for number, prompt in enumerate(prompts):
        # With one seed for all, every answer would use the same draws, and the intervals assume independence.
        seed = ((flags.seed or 0) + number) % 2**64
        try:
            start, own_warnings = rows.for_row(prompt, seed)
        except (ValueError, Error) as error:
            raise TrialFailed(f"the prompt on line {prompt.line}: {error}") from None
        if flags.target_length and start.HasField("tools") and start.tools.choice != pb.TOOL_CHOICE_NONE:
            cause = "--target-length finds a bias for end tokens, which cannot end a call: drop it, or the row's tools"
            raise TrialFailed(f"the prompt on line {prompt.line}: {cause}")
        for field, _ in start.stopping.ListFields():
            if field.name in set_aside:
                own_warnings.append(f"a row's own {field.name} is not used, since {set_aside[field.name]}")
                start.stopping.ClearField(field.name)
        if start.sampling.seed != seed:
            own_warnings.append("a row's own seed is not used, since the intervals need independent samples")
        start.sampling.seed, start.stopping.max_tokens, start.stopping.eos_bias = seed, cap, flags.eos_bias or 0.0
        starts.append(start)
        warnings |= dict.fromkeys(own_warnings)
    return starts, list(warnings)
