"""Writes a GGUF file in a published model's shape, with random weights.

Each matrix is a slice of one ring of random blocks, so making a file costs little more than writing it. The weights are
scaled so that a token's own embedding stays a large part of its hidden state. Otherwise all tokens come to look alike,
and a router sends them all to the same experts, which is far cheaper than a trained model's routing.
"""

import functools
import math
import shutil
import sys

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from engine.models.gguf.joined import joined_in
from engine.models.spec import DeltaSpec, ExpertsSpec

KINDS = ("BF16", "F16", "Q4_K_M")
# The ring's length in blocks. It is a prime above any vocabulary's size, so no two rows of a head are the same.
RING = 270_001
LOGIT_SPREAD = 2.5
# The gguf package cannot quantize to these types, so their blocks are random bytes. This gives the offsets of a block's
# float16 scales, and the ratio between them that gives the weights a mean of 0.
_SCALES = {"Q4_K": {0: 1, 2: 7.5}, "Q6_K": {208: 1}}
# The types that llama-quantize uses instead for rows that are not a multiple of 256 weights.
_IN_SMALL_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def random_gguf(path, shape, layers, kind):
    """Writes `path`, unless it is there already."""
    if path.is_file():
        return path
    random, spec = np.random.default_rng(0), shape.spec(layers)
    vectors, matrices = _vectors(spec, random), _matrices(spec, kind)
    for whole, parts in joined_in(spec, ()):
        group = vectors if parts[0] in vectors else matrices
        group[whole], *_ = [group.pop(part) for part in parts]
    # An interrupted run must not leave half a file under the final name.
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), shape.architecture)
    for key, value in (shape.model_keys(layers) | shape.tokenizer_keys()).items():
        writer.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    sizes = {weight: _size(weight, dtype) for weight, (dtype, _) in matrices.items()}
    for weight in vectors:
        writer.add_tensor_info(weight.name, weight.shape, np.float32, _size(weight, "F32"))
    for weight, (dtype, _) in matrices.items():
        writer.add_tensor_info(weight.name, weight.shape, np.float32, sizes[weight], GGMLQuantizationType[dtype])
    path.parent.mkdir(parents=True, exist_ok=True)
    if (size := sum(sizes.values())) > shutil.disk_usage(path.parent).free:
        sys.exit(f"{path} needs {size / 1e9:.1f} GB, which its disk does not have: set --layers, or another --folder")
    print(f"making {path}, of {size / 1e9:.1f} GB", flush=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in vectors.values():
        writer.write_tensor_data(values.astype(np.float32))
    ring_of = functools.cache(functools.partial(_ring, random))
    for weight, (dtype, spread) in matrices.items():
        ring = np.roll(ring_of(dtype, spread), random.integers(RING), axis=0)
        writer.write_tensor_data(np.resize(ring, sizes[weight]))
    writer.close()
    return unfinished.rename(path)


def _size(weight, dtype):
    weights, size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
    return math.prod(weight.shape) // weights * size


def _vectors(spec, random):
    """The values of each weight that is not a matrix."""
    # With mixed signs, a head that is the embedding table does not just repeat the last token.
    final = random.choice((-1, 1), spec.hidden) * LOGIT_SPREAD * spec.embedding_scale / spec.hidden**0.5
    vectors = {spec.final_norm: final}
    for layer in spec.layers:
        attention = layer.attention
        vectors |= {norm: np.ones(norm.shape) for norm in (layer.attention_norm, layer.mlp_norm, *attention.vectors)}
        vectors |= {norm: np.full(norm.shape, size) for norm, size in zip(layer.output_norms, (0.1, 0.5), strict=False)}
        if isinstance(attention, DeltaSpec):
            vectors[attention.convolution] = random.normal(0, 0.5, attention.convolution.shape)
            # So that heads remember from a few tokens to a few hundred.
            vectors[attention.rate] = -np.geomspace(0.003, 0.3, attention.value_heads)
    return vectors


def _matrices(spec, kind):
    """The type of each matrix, and the standard deviation of its weights."""
    # What llama-quantize gives more bits in Q4_K_M: the head, and the values and the MLP's output in half the layers.
    finer, depth, spreads = {spec.head.weight}, len(spec.layers), {}
    for index, layer in enumerate(spec.layers):
        attention, mlps = layer.attention, getattr(layer.mlp, "experts", [layer.mlp])
        if not depth // 8 <= index < 7 * depth // 8 or (index - depth // 8) % 3 == 2:
            finer.add((attention.qkv if isinstance(attention, DeltaSpec) else attention.value).weight)
            finer.update(mlp.down.weight for mlp in mlps)
        spreads |= {each.weight: each.weight.shape[1] ** -0.5 for each in layer.projections}
        spreads[attention.output.weight] /= 2
    spreads |= dict.fromkeys((spec.embedding, spec.head.weight), 1 / spec.embedding_scale)
    routers = {layer.mlp.router.weight for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)}

    def type_of(weight):
        if weight in routers:
            return "F32"
        if kind != "Q4_K_M":
            return kind
        dtype = "Q6_K" if weight in finer else "Q4_K"
        return _IN_SMALL_BLOCKS[dtype] if weight.shape[1] % 256 else dtype

    return {weight: (type_of(weight), spread) for weight, spread in spreads.items()}


def _ring(random, dtype, spread):
    """[block][byte]. Of a type with no blocks, 32 weights count as one."""
    kind = GGMLQuantizationType[dtype]
    if dtype not in _SCALES:
        return gguf.quantize(random.standard_normal((RING, 32), np.float32) * spread, kind).view(np.uint8)
    blocks = random.integers(0, 256, (RING, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)

    def set_scales(scale):
        for place, ratio in _SCALES[dtype].items():
            blocks[:, place : place + 2] = np.array([scale * ratio], np.float16).view(np.uint8)

    set_scales(1)
    set_scales(spread / gguf.dequantize(blocks[:1000], kind).std())
    return blocks
