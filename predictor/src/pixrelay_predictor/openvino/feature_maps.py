"""Rewrites a detector's part to keep its maps channels-last, and to use Winograd's form on them.

winograd.py explains the form, and builds it for fixed sizes. Here the graph itself works out where
the tiles lie, as a detector's maps follow the photo's shape.
With box_pooling.py, this takes Faster R-CNN from 1.2 to 1.8 times the speed of torch.
"""

import math
import platform
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pixrelay.tensors import Array
from pixrelay_predictor.openvino.winograd import FORMS, plain_kernels

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)  # where the channels go

_FORM = FORMS[0]
# Below these, Winograd gains nothing: with fewer channels the transforms cost too much, and with
# fewer tiles, fetching the larger weights does.
_FEWEST_CHANNELS, _FEWEST_TILES = 128, 100
_OUTSIDE = 1 << 29  # Gather gives zeros for an index past the end, which is the padding


def channels_last(
    original: ov.Model, shapes: Sequence[Sequence[int]], *, winograd: bool
) -> ov.Model:
    """A new graph, whose inputs and outputs of four dimensions have their channels last.

    `shapes` are those of typical inputs of the original.
    """
    graph = original.clone()
    gains = _gaining(original, shapes) if winograd and platform.machine() == "x86_64" else set()
    nodes = graph.get_ordered_ops()
    rewritten: dict[ov.Output, ov.Node] = {}  # the same map with its channels last
    kernels: dict[ov.Output, ov.Node] = {}  # a head uses the same weights on each map

    def last(value: ov.Output) -> ov.Node:
        return rewritten.get(value) or ops.transpose(value, TO_LAST)

    parameters = []
    for index, node in enumerate(nodes):
        kind, inputs = node.get_type_name(), node.input_values()
        follows = bool(inputs) and inputs[0] in rewritten
        if kind == "Parameter":
            shape = node.get_partial_shape()
            result = ops.parameter(ov.PartialShape([shape[axis] for axis in TO_LAST]), np.float32)
            parameters.append((graph.get_parameter_index(node), result))
        elif index in gains:
            if inputs[1] not in kernels:
                kernels[inputs[1]] = _transformed(inputs[1].get_node().data)
            result = _convolved(last(inputs[0]), kernels[inputs[1]])
        elif follows and kind == "Relu":
            result = ops.relu(last(inputs[0]))
        elif follows and kind == "Add" and _is_bias(inputs[1]):
            result = ops.add(last(inputs[0]), last(inputs[1]))
        elif follows and (weights := plain_kernels(node, 1)) is not None and _narrows(weights):
            result = ops.matmul(last(inputs[0]), weights[..., 0, 0].copy(), False, True)
        else:
            continue
        first = ops.transpose(result, TO_FIRST).output(0)
        node.output(0).replace(first)
        rewritten[first] = result
    values = [result.input_value(0) for result in graph.get_results()]
    outputs = [last(v).output(0) if len(v.get_partial_shape()) == 4 else v for v in values]
    return ov.Model(outputs, [parameter for _, parameter in sorted(parameters)])


def _gaining(original: ov.Model, shapes: Sequence[Sequence[int]]) -> set[int]:
    """The indexes, in a clone's ordered operations, of convolutions that gain from Winograd."""
    sized = original.clone()
    nodes = sized.get_ordered_ops()
    sized.reshape({index: [*shape] for index, shape in enumerate(shapes)})

    def gains(node: ov.Node) -> bool:
        if (weights := plain_kernels(node, 3)) is None or node.output(0).partial_shape.is_dynamic:
            return False
        rows, _, *sides = node.shape
        tiles = rows * math.prod(side // _FORM.side for side in sides)
        return bool(min(weights.shape[:2]) >= _FEWEST_CHANNELS and tiles >= _FEWEST_TILES)

    return {index for index, node in enumerate(nodes) if gains(node)}


def _is_bias(value: ov.Output) -> bool:
    return bool(value.get_node().get_type_name() == "Constant" and len(value.shape) == 4)


def _narrows(weights: Array) -> bool:
    """Whether it is cheaper to move the channels of its output than of its input."""
    return bool(len(weights) < weights.shape[1])


def _transformed(weights: Array) -> ov.Node:
    return ops.constant(
        (_FORM.of_kernel @ weights.reshape(-1, 9).T).reshape(-1, *weights.shape[:2])
    )


def _convolved(maps: ov.Node, kernels: ov.Node) -> ov.Node:
    points, filters, channels = kernels.shape
    shape = ops.shape_of(maps, "i32")
    rows, height, width = (ops.gather(shape, np.int32(axis), 0) for axis in range(3))
    reads, places = _indexes(rows, height, width)
    tiles = ops.gather(_shaped(maps, -1, channels), reads, 0)
    tiles = ops.matmul(_FORM.of_tile, _shaped(tiles, points, -1), False, False)
    products = ops.matmul(_shaped(tiles, points, -1, channels), kernels, False, True)
    outputs = ops.matmul(_FORM.to_outputs, _shaped(products, points, -1), False, False)
    return ops.gather(_shaped(outputs, -1, filters), places, 0)


def _indexes(rows: ov.Node, height: ov.Node, width: ov.Node) -> tuple[ov.Node, ov.Node]:
    """The pixels that the tiles read, and where each pixel lies among the tiles' outputs.

    Both a tile's inputs and its outputs are ordered by place within the tile, and then by tile.
    """
    side, one = np.int32(_FORM.side), np.int32(1)
    down, across = (ops.divide(ops.add(size, side - one), side) for size in (height, width))
    in_an_image = ops.multiply(down, across)
    in_all = ops.multiply(rows, in_an_image)

    def steps(count: ov.Node, step: ov.Node | np.int32) -> ov.Node:
        return ops.multiply(ops.range(np.int32(0), count, one, "i32"), step)

    def read(tiles: ov.Node, size: ov.Node, step: ov.Node | np.int32) -> ov.Node:
        at = ops.add(steps(tiles, side), np.arange(-1, side + 1, dtype=np.int32)[:, None])
        is_inside = ops.logical_and(ops.greater_equal(at, np.int32(0)), ops.less(at, size))
        return ops.select(is_inside, ops.multiply(at, step), np.int32(_OUTSIDE))

    def place(size: ov.Node, within: ov.Node, between: ov.Node | np.int32) -> ov.Node:
        at = steps(size, one)
        in_tile, tile = ops.floor_mod(at, side), ops.divide(at, side)
        return ops.add(ops.multiply(in_tile, within), ops.multiply(tile, between))

    in_one_image = ops.add(
        _shaped(read(down, height, width), side + 2, 1, 1, -1, 1),
        _shaped(read(across, width, one), side + 2, 1, 1, -1),
    )
    reads = ops.add(in_one_image, _shaped(steps(rows, ops.multiply(height, width)), -1, 1, 1))
    lines = _shaped(place(height, ops.multiply(in_all, side), across), -1, 1)
    places = ops.add(lines, place(width, in_all, one))
    return _shaped(reads, -1), ops.add(places, _shaped(steps(rows, in_an_image), -1, 1, 1))


def _shaped(value: ov.Node, *shape: int | np.int32) -> ov.Node:
    return ops.reshape(value, np.array(shape, np.int64), special_zero=False)
