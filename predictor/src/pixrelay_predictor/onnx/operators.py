"""Operators that a runtime is known to get wrong. `make onnx-nodes` finds them.

Trials can't show every difference, as some appear only at certain sizes or values.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto

from pixrelay.tensors import Array
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph, attributes_of


@dataclass(frozen=True)
class _Node:
    proto: NodeProto
    graph: OnnxGraph

    def get(self, attribute: str, default: Any = 0) -> Any:
        return attributes_of(self.proto).get(attribute, default)

    def input(self, index: int) -> str:
        return self.proto.input[index] if index < len(self.proto.input) else ""

    def numbers(self, attribute: str, index: int) -> list[Any]:
        """Newer opsets make an input of what older ones have as an attribute."""
        constant: Array | None = self.graph.constant(self.input(index))
        return list(self.get(attribute, []) if constant is None else constant.ravel())


class _Difference(NamedTuple):
    operators: str
    reason: str
    applies: Callable[[_Node], object] = lambda node: True


def _may_pool_past_the_edge(node: _Node) -> bool:
    """With `ceil_mode`, the last window may start in the padding, or reach beyond it."""
    sides = zip(node.get("kernel_shape", ()), node.get("strides", ()), strict=False)
    skips = any(kernel < stride for kernel, stride in sides)
    return bool(node.get("ceil_mode")) and (skips or any(node.get("pads", ())) or _is_dilated(node))


def _is_dilated(node: _Node) -> bool:
    return any(step > 1 for step in node.get("dilations", ()))


def _has_a_window(node: _Node) -> bool:
    return any(node.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))


def _makes_16_bits(node: _Node) -> bool:
    kind = node.get("output_dtype") or node.graph.element_type(node.input(2))
    return kind in (TensorProto.INT16, TensorProto.UINT16)


def _divides_callers_integers(node: _Node) -> bool:
    graph, operands = node.graph, node.proto.input
    is_wide = graph.element_type(operands[0]) in (TensorProto.INT32, TensorProto.INT64)
    return is_wide and all(each in {value.name for value in graph.inputs} for each in operands)


_POOLS = "MaxPool AveragePool LpPool"
_IN_OPENVINO = (
    _Difference(_POOLS, "with ceil_mode has another last window", _may_pool_past_the_edge),
    _Difference("Resize", "ignores antialiasing", lambda node: node.get("antialias")),
    _Difference(
        "Resize",
        "ignores exclude_outside",
        lambda node: node.get("exclude_outside") and node.get("mode") == "cubic",
    ),
    _Difference(
        "Resize",
        "ignores keep_aspect_ratio_policy",
        lambda node: node.get("keep_aspect_ratio_policy", "stretch") != "stretch",
    ),
    _Difference("RoiAlign", "takes another maximum", lambda node: node.get("mode") == "max"),
    _Difference("SpaceToDepth", "ignores the mode CRD", lambda node: node.get("mode") == "CRD"),
    _Difference(
        "Pad",
        "may crash where it crops",
        lambda node: any(size < 0 for size in node.numbers("pads", 1)),
    ),
    _Difference(
        "Tile",
        "gives wrong values when its repeats vary",
        lambda node: node.graph.varies(node.input(1)),
    ),
    _Difference(
        "Attention",
        "masks other positions with a window or a past",
        lambda node: node.input(4) or _has_a_window(node),
    ),
    _Difference("Unique", "sorts its result", lambda node: not node.get("sorted", 1)),
    _Difference("QLinearMatMul", "gives values that change from start to start"),
    _Difference("DynamicQuantizeLinear", "rounds to other steps"),
    _Difference("QuantizeLinear", "rounds to other steps in 16 bits", _makes_16_bits),
    _Difference("BitShift", "overflows differently"),
    _Difference("DFT", "gives other values along some axes"),
    _Difference("LSTM", "ignores peepholes", lambda node: node.input(7)),
)
# OpenVINO breaks these ties differently. Detectors may use them, as rounding decides ties anyway.
_AT_TIES = (
    _Difference("TopK", "puts equal values in another order"),
    _Difference("NonMaxSuppression", "drops a box whose overlap equals the threshold"),
)
_IN_ONNXRUNTIME = (
    _Difference("Div", "crashes on the lowest integer over -1", _divides_callers_integers),
    _Difference(
        _POOLS,
        "leaves the dilation out of auto_pad",
        lambda node: _is_dilated(node) and node.get("auto_pad", "").startswith("SAME"),
    ),
    _Difference(
        "AveragePool",
        "counts a dilated last window otherwise than the standard",
        lambda node: _is_dilated(node) and node.get("ceil_mode") and node.get("count_include_pad"),
    ),
    _Difference(
        "Attention",
        "gives a finite number for a masked product, where the standard has -inf",
        lambda node: (
            node.get("is_causal")
            and node.get("qk_matmul_output_mode") == 2
            and any(node.proto.output[3:])
        ),
    ),
)


def fault_in_openvino(graph: OnnxGraph) -> str | None:
    return _first_of(_IN_OPENVINO, graph)


def fault_at_ties(graph: OnnxGraph) -> str | None:
    """How OpenVINO would break ties differently in this graph, if it would."""
    return _first_of(_AT_TIES, graph)


def fault_in_onnxruntime(graph: OnnxGraph) -> str | None:
    return _first_of(_IN_ONNXRUNTIME, graph)


def _first_of(differences: Iterable[_Difference], graph: OnnxGraph) -> str | None:
    for node in graph.all_nodes():
        for each in differences:
            if node.op_type in each.operators.split() and each.applies(_Node(node, graph)):
                return f"its {node.op_type} {each.reason}"
    return None


def layer_in_training(graph: OnnxGraph) -> str | None:
    for proto in graph.all_nodes():
        node, kind = _Node(proto, graph), proto.op_type
        if kind == "Dropout" and any(node.numbers("training_mode", 2)):
            return "dropout"
        # Before opset 14, only its further outputs show the mode.
        if kind == "BatchNormalization" and (node.get("training_mode") or any(proto.output[1:])):
            return "batch norm"
        if kind == "ReduceMean" and _averages_over_images(node):
            return "batch norm"
    return None


def _averages_over_images(node: _Node) -> bool:
    """As a batch norm does in training, for each channel."""
    axes, shape = node.numbers("axes", 1), node.graph.shape(node.input(0))
    if shape is None:  # a lone axis 0 may then be that of a stack
        return len(axes) > 1 and sorted(axes) == [0, *range(2, len(axes) + 1)]
    rank = len(shape)
    return rank > 1 and sorted(axis % rank for axis in axes) == [0, *range(2, rank)]
