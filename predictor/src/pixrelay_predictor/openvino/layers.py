"""Finds the layers that could run in INT8, and measures what flows into them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.passes import ConstantFolding, Manager

from pixrelay.tensors import Array, Tensors


@dataclass(frozen=True)
class Layer:
    """A convolution or a matrix product with constant weights."""

    name: str
    weights: Array  # [groups, outputs in a group, inputs in a group, places in the kernel]
    is_dense: bool
    pads: bool


@dataclass(frozen=True)
class Statistics:
    """Statistics for each channel of a tensor, over the calibration photos."""

    # The largest magnitudes below and above 0, as [2, channels], and the same without the most
    # extreme photo. Their difference predicts how far new photos will exceed the range.
    reach: Array
    second_reach: Array
    photos: int
    mean: Array
    size: Array  # the mean absolute value, which a few huge values sway less than a variance
    positions: Array  # for each layer that reads it, how often a photo uses each weight
    is_roundable: bool  # it was finite, and more than a constant


def with_plain_weights(original: ov.Model) -> ov.Model:
    """A copy whose weights are folded into constants, and whose operations have unique names."""
    graph, passes = original.clone(), Manager()
    passes.register_pass(ConstantFolding())
    passes.run_passes(graph)
    names = set()
    for index, node in enumerate(graph.get_ordered_ops()):
        if node.get_type_name() == "MatMul" and node.get_attributes()["transpose_a"]:
            node = _with_channels_last(node)
        name = node.get_friendly_name()
        node.set_friendly_name(name := f"{name}/{index}" if name in names else name)
        names.add(name)
    return graph


def _with_channels_last(product: ov.Node) -> ov.Node:
    left, right = product.input_values()
    rank = left.get_partial_shape().rank
    if rank.is_dynamic or rank.get_length() < 2 or right.get_node().get_type_name() != "Constant":
        return product
    *others, rows, columns = range(rank.get_length())
    turned = ops.transpose(left, [*others, columns, rows])
    plain = ops.matmul(turned, right, False, product.get_attributes()["transpose_b"])
    product.output(0).replace(plain.output(0))
    return plain


def nodes_of(graph: ov.Model) -> dict[str, ov.Node]:
    return {node.get_friendly_name(): node for node in graph.get_ops()}


def layers_by_input(graph: ov.Model) -> list[list[Layer]]:
    """Groups the layers, in graph order, by their input tensor, whose quantization they share."""
    found = defaultdict(list)
    for node in graph.get_ordered_ops():
        if layer := _layer(node):
            found[node.input_value(0), layer.is_dense].append(layer)
    return list(found.values())


def _layer(node: ov.Node) -> Layer | None:
    if (kind := node.get_type_name()) not in ("Convolution", "GroupConvolution", "MatMul"):
        return None
    source, how = node.input_value(1).get_node(), node.get_attributes()
    if source.get_type_name() == "Convert":  # weights that are stored in FP16
        source = source.input_value(0).get_node()
    if not (
        source.get_type_name() == "Constant"
        and source.get_element_type() in (ov.Type.f32, ov.Type.f16)
        and node.get_element_type() == ov.Type.f32
        and (rank := node.input(0).get_partial_shape().rank).is_static
        and rank.get_length() > 1
    ):
        return None
    name, weights = node.get_friendly_name(), source.data.astype(np.float32, copy=False)
    if kind == "MatMul":
        if weights.ndim != 2 or how["transpose_a"]:
            return None
        weights = weights if how["transpose_b"] else weights.T
        return Layer(name, weights[None, :, :, None], is_dense=True, pads=False)
    weights = weights[None] if kind == "Convolution" else weights
    pads = any([*how["pads_begin"], *how["pads_end"]]) or how["auto_pad"].startswith("same")
    return Layer(name, weights.reshape(*weights.shape[:3], -1), is_dense=False, pads=pads)


def statistics_graph(original: ov.Model, groups: Sequence[Sequence[Layer]]) -> ov.Model:
    """It has two outputs for each group, which `gathered` reads."""
    graph = original.clone()
    nodes = nodes_of(graph)
    outputs: list[ov.Node] = []
    for layers in groups:
        value = nodes[layers[0].name].input_value(0)
        axes = list(range(value.get_partial_shape().rank.get_length()))
        del axes[-1 if layers[0].is_dense else 1]
        reduced = [each(value, axes) for each in (ops.reduce_min, ops.reduce_max, ops.reduce_mean)]
        counts = [ops.reduce_prod(ops.shape_of(nodes[each.name]), [0], True) for each in layers]
        outputs += (
            ops.concat([*reduced, ops.reduce_mean(ops.abs(value), axes)], 0),
            ops.concat(counts, 0),
        )
    return ov.Model(outputs, graph.get_parameters())


def gathered(groups: Sequence[Sequence[Layer]], runs: Iterable[Tensors]) -> list[Statistics]:
    """From the outputs of `statistics_graph` for each photo."""
    columns = zip(*(run.values() for run in runs), strict=True)
    found = []
    for layers in groups:
        values, counts = np.stack(next(columns)), np.mean(next(columns), 0)
        lows, highs, means, sizes = np.split(values, 4, axis=1)
        positions = counts / [math.prod(layer.weights.shape[:2]) for layer in layers]
        furthest = np.sort(np.stack([-lows, highs], 1).clip(0), 0)[-2:]
        varies = len(values) == 1 or np.ptp(values, 0).any()
        is_roundable = bool(
            np.isfinite(values).all() and varies and furthest.any() and counts.all()
        )
        found.append(
            Statistics(
                furthest[-1],
                furthest[0],
                len(values),
                means.mean(0),
                sizes.mean(0),
                positions,
                is_roundable,
            )
        )
    return found
