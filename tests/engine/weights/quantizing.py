"""Quantize a checkpoint in place, and compare what is read from it with what its method's library gives."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from engine.checkpoint import open_checkpoint
from tests.engine.driving import TOLERANCE, backend_for, edit_config, error, in_chunks, logits_of, random_tokens
from tests.engine.driving import reference as load_reference


def quantize(folder, method, convert, chosen=lambda name: name.endswith("_proj.weight")):
    """`convert` gives the stored tensors for a weight, and the weight that they mean. Returns the second, by name."""
    stored, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        parts, meant[name] = convert(name, weight) if chosen(name) else ({name: weight}, weight)
        stored |= parts
    plain = folder / "plain"
    plain.mkdir()
    (plain / "config.json").write_bytes((folder / "config.json").read_bytes())
    for place, tensors in ((plain, meant), (folder, stored)):
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, place / "new")
        (place / "new").replace(place / "model.safetensors")
    edit_config(folder, quantization_config=method)
    return meant


def assert_reads_as(folder, meant):
    """To the last bit, whole and in slices that cut through words and tiles."""
    tensors = open_checkpoint(folder).tensors
    assert tensors.keys() >= meant.keys()
    for name, weight in meant.items():
        source = tensors[name]
        assert source.nbytes == 2 * weight.numel(), name
        slices = [source.floats(first, first + 13) for first in range(0, len(weight), 13)]
        for got in (source.floats(), np.concatenate(slices)):
            np.testing.assert_array_equal(got, weight.float().numpy(), name)


def assert_serves(folder, backend):
    tokens = random_tokens(40)
    want = logits_of(load_reference(folder / "plain"), tokens)
    assert error(in_chunks(backend_for(folder, backend), tokens, (25,)), want) < TOLERANCE


def fp8_by_rows(name, weight):
    scales = weight.float().abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    parts = {name: codes, f"{name}_scale": scales, name.replace("weight", "input_scale"): torch.tensor(1.0)}
    return parts, (codes.float() * scales).bfloat16()
