"""Quantize a checkpoint in place, and compare what is read from it with what its method's library gives."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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


def _in_groups_of_16(weight):
    """Codes from 0 to 15 around a zero of 8, each group's scale, and the weight that they mean."""
    groups = weight.float().unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    steps = (groups / scales).round()
    return (steps + 8).flatten(1).int(), scales[..., 0], (steps.half() * scales).flatten(1)


def _words(codes, order=range(8)):
    """Eight codes of each row in each word."""
    eights = codes.unflatten(1, (-1, 8))
    return sum(eights[..., index] << 4 * place for place, index in enumerate(order))


def as_awq(name, weight):
    (codes, scales, meant), stem, order = (
        _in_groups_of_16(weight),
        name.removesuffix("weight"),
        (0, 2, 4, 6, 1, 3, 5, 7),
    )
    zeros = _words(torch.full(scales.T.shape, 8, dtype=torch.int32))
    return {f"{stem}qweight": _words(codes.T, order), f"{stem}qzeros": zeros, f"{stem}scales": scales.T}, meant


def as_gptq(name, weight):
    (codes, scales, meant), stem = _in_groups_of_16(weight), name.removesuffix("weight")
    zeros = _words(torch.full(scales.T.shape, 7, dtype=torch.int32))
    return {f"{stem}qweight": _words(codes).T, f"{stem}qzeros": zeros, f"{stem}scales": scales.T}, meant


def as_packed_integers(name, weight):
    codes, scales, meant = _in_groups_of_16(weight)
    return {
        f"{name}_packed": _words(codes),
        f"{name}_scale": scales,
        f"{name}_shape": torch.tensor(weight.shape),
    }, meant


def as_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)
