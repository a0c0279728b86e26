"""Rewrites a graph's 3x3 convolutions to need under half of the multiplications.

OpenVINO's direct convolutions already run at the processor's peak, and it has no Winograd form for
x86. So that form is built here from its own operations: cut the input into overlapping tiles,
transform each, multiply by transformed weights, and transform back.

Only rounding differs, but a tile shares it: a huge value or a NaN spoils its whole tile.
"""

import math
import platform
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pixrelay.tensors import Array

# Outside these bounds the direct form is about as fast, or faster, with AVX-512.
_FEWEST_CHANNELS = {4: 64, 2: 128}  # by tile side; with fewer, the transforms cost too much
_FEWEST_TILES = 49  # with fewer, fetching the larger weights cancels the gain
_MOST_PIXELS_A_CHANNEL = 112  # with more, the tiles' memory traffic cancels the gain
# These bound the memory that each compiled copy of a graph adds, in elements.
_MOST_PIXEL_VALUES = 2 << 20
_MOST_ADDED_WEIGHTS = 8 << 20

_ELEMENTWISE = {"Add": ops.add, "Multiply": ops.multiply, "Relu": ops.relu}


@dataclass(frozen=True)
class _Form:
    """Gives a square of `side` outputs from each square of `side` + 2 inputs."""

    side: int
    of_tile: Array
    of_kernel: Array
    to_outputs: Array


def _form(*points: float) -> _Form:
    """Toom-Cook's matrices, for these points of interpolation and infinity."""
    size = len(points) + 1

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    along_one_axis = np.linalg.inv(evaluation(size)).T, evaluation(3), evaluation(size - 2).T
    return _Form(size - 2, *(np.kron(m, m).astype(np.float32) for m in along_one_axis))


FORMS = _form(0, 1, -1, 2, -0.5), _form(0, 1, -1)  # the largest saving first


def with_winograd(original: ov.Model) -> ov.Model:
    """A new graph, or the same one if none of its convolutions would gain."""
    # The bounds are measured on x86 alone.
    if platform.machine() != "x86_64" or not any(map(_form_for, original.get_ops())):
        return original
    graph, spare = original.clone(), _MOST_ADDED_WEIGHTS
    rewritten: dict[ov.Output, ov.Node] = {}  # each as a row of channels for every pixel

    def pixels(image: ov.Output) -> ov.Node:
        return rewritten.get(image) or _to_pixels(image)

    for node in graph.get_ordered_ops():
        inputs = node.input_values()
        if (form := _form_for(node)) and (added := _added_weights(node, form)) <= spare:
            spare -= added
            result = _convolved(pixels(inputs[0]), node, form)
        elif any(value in rewritten for value in inputs) and _works_on_pixels(node):
            result = _ELEMENTWISE[node.get_type_name()](*map(pixels, inputs))
        else:
            continue
        image = _to_image(result, *node.shape)
        node.output(0).replace(image)
        rewritten[image] = result
    return graph if rewritten else original


def plain_kernels(node: ov.Node, side: int) -> Array | None:
    """The weights of a convolution with square kernels of `side` that keeps a map's size."""
    if node.get_type_name() != "Convolution":
        return None
    weights, how = node.input_value(1).get_node(), node.get_attributes()
    is_plain = (
        weights.get_type_name() == "Constant"
        and weights.get_element_type() == ov.Type.f32
        and list(weights.shape)[2:] == [side, side]
        and all(how[key] == [1, 1] for key in ("strides", "dilations"))
        and all(how[key] == [side // 2] * 2 for key in ("pads_begin", "pads_end"))
    )
    return weights.data if is_plain else None


def _form_for(node: ov.Node) -> _Form | None:
    if (weights := plain_kernels(node, 3)) is None or node.input(0).get_partial_shape().is_dynamic:
        return None
    rows, _, height, width = node.shape
    fewest, most = sorted(weights.shape[:2])
    if rows * height * width > min(_MOST_PIXELS_A_CHANNEL * fewest, _MOST_PIXEL_VALUES / most):
        return None
    for form in FORMS:
        tiles = rows * math.ceil(height / form.side) * math.ceil(width / form.side)
        fills_tiles = min(height, width) >= 3 * form.side
        if fills_tiles and tiles >= _FEWEST_TILES and fewest >= _FEWEST_CHANNELS[form.side]:
            return form
    return None


def _added_weights(convolution: ov.Node, form: _Form) -> int:
    filters, channels, *_ = convolution.input(1).get_shape()
    return int(filters * channels * (len(form.of_tile) - 9))


def _works_on_pixels(node: ov.Node) -> bool:
    if node.get_type_name() not in _ELEMENTWISE or node.get_output_partial_shape(0).is_dynamic:
        return False
    whole = node.get_output_partial_shape(0)
    fitting = whole, ov.PartialShape([1, node.shape[1], 1, 1])
    return all(value.get_partial_shape() in fitting for value in node.input_values())


def _convolved(pixels: ov.Node, convolution: ov.Node, form: _Form) -> ov.Node:
    weights = convolution.input_value(1).get_node().data
    (filters, channels), points = weights.shape[:2], len(form.of_tile)
    rows, _, height, width = convolution.shape
    numbered = np.arange(rows * height * width).reshape(rows, height, width)
    kernels = (form.of_kernel @ weights.reshape(-1, 9).T).reshape(points, filters, channels)

    # Gather gives zeros for an index past the end, which is the padding.
    tiles = ops.gather(pixels, _tiled(numbered, form.side, margin=1), 0)
    tiles = ops.matmul(form.of_tile, _shaped(tiles, points, -1), False, False)
    products = ops.matmul(_shaped(tiles, points, -1, channels), ops.constant(kernels), False, True)
    outputs = ops.matmul(form.to_outputs, _shaped(products, points, -1), False, False)
    places = np.argsort(_tiled(numbered, form.side, margin=0))[: numbered.size]
    return ops.gather(_shaped(outputs, -1, filters), places.astype(np.int32), 0)


def _tiled(numbered: Array, side: int, margin: int) -> Array:
    """The pixels' numbers, ordered by place within a tile and then by tile."""
    _, height, width = numbered.shape
    padding = (0, 0), (margin, margin + -height % side), (margin, margin + -width % side)
    padded, size = np.pad(numbered, padding, constant_values=numbered.size), side + 2 * margin
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    return windows[:, ::side, ::side].transpose(3, 4, 0, 1, 2).ravel().astype(np.int32)


# In three dimensions, OpenVINO sees that these transposes match its layout, and copies nothing.
def _to_pixels(image: ov.Output) -> ov.Node:
    rows, channels, *_ = image.shape
    return _shaped(ops.transpose(_shaped(image, rows, channels, -1), (0, 2, 1)), -1, channels)


def _to_image(pixels: ov.Node, rows: int, channels: int, *size: int) -> ov.Output:
    planes = ops.transpose(_shaped(pixels, rows, -1, channels), (0, 2, 1))
    return _shaped(planes, rows, channels, *size).output(0)


def _shaped(value: ov.Output | ov.Node, *shape: int) -> ov.Node:
    return ops.reshape(value, shape, special_zero=False)
