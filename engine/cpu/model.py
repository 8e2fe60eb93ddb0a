"""Builds the `PackedModel` that the kernels read, from a spec and its tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.backend import Floats, Report
from engine.cpu import delta
from engine.cpu.layout import LAYER, DeltaModel, DeltaSizes, Layer, PackedModel, Sizes, padded
from engine.cpu.packing import pack
from engine.cpu.quantized import QUANTIZED
from engine.cpu.vectors import LANES
from engine.models.spec import AttentionSpec, DeltaSpec, ExpertsSpec, ModelSpec, Projection, Rope, Weight
from engine.weights.stored import Tensors


def pack_model(
    spec: ModelSpec, tensors: Tensors, form_of: dict[Weight, str], threads: int, report: Report
) -> PackedModel:
    layers = _layers(spec)
    attention = spec.attentions[0]
    mixture = next((layer.mlp for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)), None)
    queries, keys = (padded(each.weight.shape[0]) for each in (attention.query, attention.key))
    sizes = Sizes(
        hidden=spec.hidden,
        cached_layers=len(spec.attentions),
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        padded_head=padded(attention.head_size, LANES),
        pairs=len(attention.rope.frequencies),
        score_scale=attention.scale,
        keys_start=queries,
        values_start=queries + keys,
        head_norms=bool(attention.head_norms),
        gated=attention.gated,
        output_norms=bool(spec.layers[0].output_norms),
        gelu=spec.layers[0].mlp.activation != "silu",
        experts=len(mixture.experts) if mixture else 0,
        chosen=mixture.chosen if mixture else 0,
        normalizes_chosen=bool(mixture and mixture.normalized),
        head=sum(len(layer.projections) for layer in spec.layers),
        rounds=any(form in QUANTIZED for form in form_of.values()),
        embedding_scale=spec.embedding_scale,
        epsilon=spec.epsilon,
    )

    def norms(weights: Sequence[Weight], width: int) -> Floats:
        return _stack([tensors[weight.name].floats() + np.float32(spec.norm_offset) for weight in weights], width)

    before = [norm for layer in spec.layers for norm in (layer.attention_norm, layer.mlp_norm)]
    return PackedModel(
        sizes=sizes,
        layers=np.array(layers, LAYER),
        norms=norms([*before, spec.final_norm], padded(spec.hidden)),
        output_norms=norms([norm for layer in spec.layers for norm in layer.output_norms], padded(spec.hidden)),
        head_norms=norms([norm for each in spec.attentions for norm in each.head_norms], attention.head_size),
        delta=_pack_deltas(spec, tensors),
        linears=pack(_groups(spec), tensors, form_of, threads, report),
    )


def distinct_ropes(spec: ModelSpec) -> list[Rope]:
    return list(dict.fromkeys(attention.rope for attention in spec.attentions))


def _layers(spec: ModelSpec) -> list[Layer]:
    layers: list[Layer] = []
    ropes, first = distinct_ropes(spec), 0
    for layer in spec.layers:
        mixer = layer.attention
        window, rope = (mixer.window, ropes.index(mixer.rope)) if isinstance(mixer, AttentionSpec) else (0, 0)
        recurrent = isinstance(mixer, DeltaSpec)
        index = sum(earlier.recurrent == recurrent for earlier in layers)
        layers.append(Layer(first, recurrent, index, window, rope, isinstance(layer.mlp, ExpertsSpec)))
        first += len(layer.projections)
    return layers


def _groups(spec: ModelSpec) -> list[list[Projection]]:
    """Every projection, in the order of `PackedModel.linears`.

    Gate and up form one group, as they are read together.
    """
    groups: list[list[Projection]] = []
    for layer in spec.layers:
        groups += [[projection] for projection in layer.attention.projections]
        if isinstance(layer.mlp, ExpertsSpec):
            groups.append([layer.mlp.router])
        for mlp in layer.mlp.experts if isinstance(layer.mlp, ExpertsSpec) else [layer.mlp]:
            groups += [[mlp.gate, mlp.up], [mlp.down]]
    return groups + ([[spec.head]] if spec.tied else [[spec.head], [Projection(spec.embedding)]])


def _stack(rows: Sequence[Floats], width: int) -> Floats:
    table = np.zeros((len(rows), width), np.float32)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def _pack_deltas(spec: ModelSpec, tensors: Tensors) -> DeltaModel:
    layers = [layer.attention for layer in spec.layers if isinstance(layer.attention, DeltaSpec)]
    sizes = _delta_sizes(layers[0], len(layers), spec.epsilon) if layers else DeltaSizes()
    heads = sizes.key_heads * sizes.sharing

    def read(weight: Weight) -> Floats:
        return tensors[weight.name].floats()

    return DeltaModel(
        sizes=sizes,
        convolutions=_stack(
            [_by_key_head(read(layer.convolution), sizes).ravel() for layer in layers],
            sizes.key_heads * sizes.taps * sizes.channels,
        ),
        rates=_stack([np.exp(read(layer.rate)) if layer.log_rate else -read(layer.rate) for layer in layers], heads),
        decay_biases=_stack([read(layer.decay_bias) for layer in layers], heads),
        norms=_stack([read(layer.norm) for layer in layers], sizes.padded_value),
    )


def _delta_sizes(layer: DeltaSpec, count: int, epsilon: float) -> DeltaSizes:
    sharing, taps = layer.value_heads // layer.key_heads, layer.convolution.shape[-1]
    padded_key, padded_value = padded(layer.key_size, LANES), padded(layer.value_size, delta.STRIP)
    channels = 2 * padded_key + sharing * padded_value
    gates, strengths, decays, end = np.cumsum([padded(each.weight.shape[0]) for each in layer.projections[:4]]).tolist()
    return DeltaSizes(
        layers=count,
        key_heads=layer.key_heads,
        sharing=sharing,
        tiled=layer.tiled,
        key_size=layer.key_size,
        value_size=layer.value_size,
        padded_key=padded_key,
        padded_value=padded_value,
        channels=channels,
        taps=taps,
        head_state=(taps - 1) * channels + sharing * layer.key_size * padded_value,
        gates_start=gates,
        strengths_start=strengths,
        decays_start=decays,
        row_width=end,
        epsilon=epsilon,
    )


def _by_key_head(convolution: Floats, sizes: DeltaSizes) -> Floats:
    """Reorder a convolution's weights as [key head][tap][channel]."""
    heads, taps = sizes.key_heads, sizes.taps
    queries, keys, values = np.split(
        convolution.reshape(-1, taps), [heads * sizes.key_size, 2 * heads * sizes.key_size]
    )
    if sizes.tiled:
        values = values.reshape(sizes.sharing, heads, -1).swapaxes(0, 1)

    def spread(part: Floats, size: int, width: int) -> Floats:
        each = part.reshape(heads, -1, size, taps)
        return np.pad(each, ((0, 0), (0, 0), (0, width - size), (0, 0))).reshape(heads, -1, taps)

    parts = [spread(part, sizes.key_size, sizes.padded_key) for part in (queries, keys)]
    return np.concatenate([*parts, spread(values, sizes.value_size, sizes.padded_value)], axis=1).swapaxes(1, 2)
