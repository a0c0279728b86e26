"""Rounds layers to INT8. Each is rounded once, and any selection of them then makes a graph.

NNCF would calibrate again for every selection, which a search can't afford.

A tensor has one step size for all its channels, so a wide channel coarsens the others. Scaling the
channels, and the weights inversely, moves that difficulty into the weights, as SmoothQuant does.
How much of it to move is chosen for each tensor, by the rounding noise that its statistics predict.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pixrelay.tensors import Array
from pixrelay_predictor.openvino.layers import Layer, Statistics, nodes_of

_STRENGTHS = (0, 0.25, 0.5, 0.75)  # how much to smooth; at 1, no channel would have headroom
_HEADROOMS = (1, 1.4, 2)  # times the range that the calibration photos reached
_FINE_LEVELS = 2**22 + 1
_FETCH = 32  # fetching a weight from memory takes about as long as this many uses of it
_TINY = np.float32(1e-12)


@dataclass(frozen=True)
class _Grid:
    """A tensor's quantization parameters. For each channel, value = step * (level - zero)."""

    steps: Array
    zeros: Array
    lowest: int  # of the 256 levels: 0 or -128

    @property
    def only_rounds(self) -> bool:
        """Whether all channels share one step and no offset, so that any operation can read it."""
        return self.lowest == 0 and not (self.zeros.any() or np.ptp(self.steps))


@dataclass(frozen=True)
class _Rounded:
    name: str
    levels: Array  # shaped as `Layer.weights`
    steps: Array  # for each output
    bias: Array  # corrects for the zero points, and for the mean error of the rounded weights


@dataclass(frozen=True, eq=False)
class Unit:
    """The layers that read one tensor, quantized. They go into INT8 together or not at all."""

    layers: tuple[_Rounded, ...]
    grid: _Grid
    is_dense: bool
    work: float  # for a photo, in multiplications
    noise: float  # predicted, as a share of the power of the layers' outputs


def rounded(node: ov.Node, layers: Sequence[Layer], seen: Statistics, top: int) -> Unit:
    """Quantizes the layers. `node` is the first of them, and `top` the largest weight level."""
    strengths = (0,) if _shortcuts(node) and not seen.reach[0].any() else _STRENGTHS
    choices, pads = [*product(strengths, _HEADROOMS)], any(layer.pads for layer in layers)
    grids = [_grid(_limits(seen.reach, *each), pads=pads) for each in choices]
    clipped = [_clipping(seen, _limits(seen.second_reach, *each)) for each in choices]
    noises = np.mean([_noises(layer, grids, clipped, seen, top) for layer in layers], 0)
    grid = grids[noises.argmin()]
    work = float((seen.positions + _FETCH) @ [layer.weights.size for layer in layers])
    weights = tuple(_rounded(layer, grid, seen, top) for layer in layers)
    return Unit(weights, grid, layers[0].is_dense, work, float(noises.min()))


def _limits(reach: Array, strength: float, headroom: float) -> Array:
    # A channel that was small in calibration may be larger later, so use at least the median.
    reach = np.maximum(reach, np.median(reach, 1, keepdims=True))
    widest = reach.max(1, keepdims=True)
    limits: Array = (
        headroom * np.maximum(reach, widest / 1024) ** strength * widest ** (1 - strength)
    )
    return limits.astype(np.float32)


def _clipping(seen: Statistics, limits: Array) -> Array:
    """Estimates each channel's clipping error on a photo that played no part in setting `limits`.

    It is weighted up, as a peak spans several values, and its error doesn't average out.
    """
    excess: Array = np.square((seen.reach - limits).clip(0)).sum(0)
    return excess / (seen.photos * math.sqrt(max(1, seen.positions[0])))


def _grid(limits: Array, *, pads: bool) -> _Grid:
    below, above = limits
    if pads and below.any():  # padding adds the level 0, which must then stand for the value 0
        return _Grid(np.maximum(below, above) / 127 + _TINY, np.zeros_like(above), lowest=-128)
    steps = (below + above) / 255 + _TINY
    return _Grid(steps, np.rint(below / steps), lowest=0)


def _by_input(layer: Layer, values: Array) -> Array:
    return values.reshape(len(layer.weights), 1, -1)


def _noises(
    layer: Layer, grids: Sequence[_Grid], clipped: Sequence[Array], seen: Statistics, top: int
) -> list[float]:
    """Rounding to a step adds noise whose power is a twelfth of that step's square."""
    peaks, gains = np.abs(layer.weights).max(3), np.square(layer.weights).sum((1, 3))[:, None]
    power, noises = _by_input(layer, seen.size.astype(np.float64) ** 2), []
    for grid, lost in zip(grids, clipped, strict=True):
        steps = _by_input(layer, grid.steps)
        weight_steps = (peaks * steps).max(2).astype(np.float64) / top
        levels = (power / steps / steps).sum(2) * layer.weights.shape[3]
        noise = (gains * (steps**2 + 12 * _by_input(layer, lost))).sum() + (
            weight_steps**2 * levels
        ).sum()
        noises.append(noise / 12 / ((gains * power).sum() + _TINY))
    return noises


def _rounded(layer: Layer, grid: _Grid, seen: Statistics, top: int) -> _Rounded:
    exact = layer.weights * _by_input(layer, grid.steps)[..., None]
    steps = np.abs(exact).max((2, 3), keepdims=True) / top
    steps[steps < _TINY**2] = 1
    levels = _rounded_kernels(exact / steps).clip(-top, top)
    means, zeros = _by_input(layer, seen.mean / grid.steps), _by_input(layer, grid.zeros)
    bias = (exact.sum(3) * means - (levels * steps).sum(3) * (means + zeros)).sum(2, np.float64)
    return _Rounded(layer.name, levels.astype(np.int8), steps, bias.astype(np.float32))


def _rounded_kernels(exact: Array) -> Array:
    """Keeps each kernel's sum close too, which matters most as neighbouring pixels are alike."""
    levels: Array = np.rint(exact)
    if exact.shape[3] > 1:
        missing = np.rint((errors := exact - levels).sum(3, keepdims=True))
        ranks = (-np.sign(missing) * errors).argsort(3).argsort(3)
        levels += np.sign(missing) * (ranks < np.abs(missing))
    return levels


def _shortcuts(node: ov.Node) -> list[ov.Input]:
    """The residual additions that share a convolution's input, and should read it in INT8 too.

    The wide tensors between a ResNet's blocks then never exist as floats.
    """
    if node.get_type_name() == "MatMul":
        return []
    ports = node.input_value(0).get_target_inputs()
    return [port for port in ports if port.get_node().get_type_name() == "Add"]


def with_int8(original: ov.Model, units: Iterable[Unit]) -> ov.Model:
    graph = original.clone()
    nodes, convolved = nodes_of(graph), []
    for unit in units:
        layers = [nodes[layer.name] for layer in unit.layers]
        grid, value = unit.grid, layers[0].input_value(0)
        ports = [node.input(0) for node in layers]
        ports += _shortcuts(layers[0]) if grid.only_rounds else []
        pool = value.get_node()
        if pool.get_type_name() == "MaxPool" and not unit.is_dense and _only(ports, value):
            ports = [pool.input(0)]  # the same result, from a quarter of the bytes
        rank = value.get_partial_shape().rank.get_length()
        shape = [1] * rank
        shape[-1 if unit.is_dense else 1] = -1
        on_grid = _on_grid(ports[0].get_source_output(), grid, shape)
        for port in ports:
            port.replace_source_output(on_grid)
        for node, layer in zip(layers, unit.layers, strict=True):
            output = _replace_weights(node, layer, grid.steps.max(), shape)
            if not unit.is_dense:
                convolved.append((output, _bound(layer)))
    for output, bound in convolved:
        _fuse_with_sum(output, bound)
    graph.validate_nodes_and_infer_types()
    return graph


def _only(ports: Sequence[ov.Input], value: ov.Output) -> bool:
    return len(ports) == len(value.get_target_inputs())


def _on_grid(value: ov.Output, grid: _Grid, shape: Sequence[int]) -> ov.Output:
    """Quantizes `value` in units of the largest step. OpenVINO fuses this into the layer before."""
    step = grid.steps.max()
    if (grid.steps != step).any():
        value = ops.multiply(value, (step / grid.steps).reshape(shape))
    if grid.zeros.any():
        value = ops.add(value, (step * grid.zeros).reshape(shape))
    ends = [ops.constant(np.float32(step * level)) for level in (grid.lowest, grid.lowest + 255)]
    return ops.fake_quantize(value, *ends, *ends, 256).output(0)


def _replace_weights(
    node: ov.Node, layer: _Rounded, step: float, shape: Sequence[int]
) -> ov.Output:
    """Returns what now stands for the node's output."""
    own = list(node.input(1).get_shape())
    levels, steps = layer.levels, layer.steps / step
    if node.get_type_name() == "MatMul" and not node.get_attributes()["transpose_b"]:
        levels, steps = levels[0, :, :, 0].T, steps.reshape(1, -1)
    else:
        outputs = own[: 1 + (node.get_type_name() == "GroupConvolution")]
        steps = steps.reshape(outputs + [1] * (len(own) - len(outputs)))
    integers = ops.constant(np.ascontiguousarray(levels).reshape(own))
    weights = ops.multiply(ops.convert(integers, np.float32), steps)
    node.input(1).replace_source_output(weights.output(0))
    readers = node.output(0).get_target_inputs()
    corrected = ops.add(node, layer.bias.reshape(shape)).output(0)
    for port in readers:
        port.replace_source_output(corrected)
    return corrected


def _bound(layer: _Rounded) -> float:
    """An upper bound on the magnitude of the layer's outputs."""
    sums = np.abs(layer.levels).sum((2, 3), keepdims=True)
    return float(255 * (sums * layer.steps).max() + np.abs(layer.bias).max())


def _fuse_with_sum(value: ov.Output, bound: float) -> None:
    """Lets OpenVINO fuse a convolution's output, `value`, with its addition to an INT8 shortcut.

    It does so only if a FakeQuantize lies between them, so this adds one that covers `bound` and is
    too fine to change anything. That gains about 4% on ResNet-50.
    """
    ports = [*value.get_target_inputs()]
    if len(ports) != 1 or (add := ports[0].get_node()).get_type_name() != "Add":
        return
    other = add.input_value(1 - ports[0].get_index()).get_node()
    if other.get_type_name() == "Constant":  # a bias
        _fuse_with_sum(add.output(0), bound + float(np.abs(other.data).max()))
    elif other.get_type_name() == "FakeQuantize":
        ends = [ops.constant(np.float32(end)) for end in (-bound - 1, bound + 1)]
        ports[0].replace_source_output(
            ops.fake_quantize(value, *ends, *ends, _FINE_LEVELS).output(0)
        )
