"""Skips a vision transformer's work on tokens that its output never reads.

Most use only the first (class) token of their last layer. After that layer's attention, no token
affects another, so the others can be dropped there instead of at the end.
"""

import openvino as ov
import openvino.opset13 as ops

_ELEMENTWISE = {"Add", "Subtract", "Multiply", "Divide", "Convert", "FakeQuantize"}
_ELEMENTWISE |= {"Gelu", "Erf", "Relu", "Sigmoid", "Swish", "Tanh"}


def with_class_token_only(original: ov.Model) -> ov.Model:
    """A new graph, or the same one if it picks no first token."""
    if not any(map(_picks_first_token, original.get_ops())):
        return original
    graph = original.clone()
    narrowed: list[ov.Node] = []  # each needs only the first token of its inputs
    for node in reversed(graph.get_ordered_ops()):
        readers = (port.get_node() for out in node.outputs() for port in out.get_target_inputs())
        if _picks_first_token(node) or (
            _keeps_tokens_apart(node) and all(reader in narrowed for reader in readers)
        ):
            narrowed.append(node)
    for node in narrowed:
        for port in node.inputs() if node.get_type_name() in _ELEMENTWISE else [node.input(0)]:
            value = port.get_source_output()
            if value.get_node() not in narrowed and _has_several_tokens(value):
                port.replace_source_output(ops.gather(value, [0], -2).output(0))
    graph.validate_nodes_and_infer_types()
    return graph


def _picks_first_token(node: ov.Node) -> bool:
    return (
        node.get_type_name() == "Gather"
        and _rank(node.input_value(0)) == 3
        and _constant(node.input_value(1)) == [0]
        and _constant(node.input_value(2)) in ([1], [-2])
    )


def _keeps_tokens_apart(node: ov.Node) -> bool:
    """Whether a node treats each token on its own, and gives [rows, tokens, features]."""
    match node.get_type_name():
        case "MatMul":
            apart = _rank(node.input_value(1)) == 2 and not node.get_attributes()["transpose_a"]
        case "MVN":
            apart = node.get_input_size() == 2 and _constant(node.input_value(1)) in ([2], [-1])
        case name:
            apart = name in _ELEMENTWISE
    return apart and _rank(node.output(0)) == 3


def _has_several_tokens(value: ov.Output) -> bool:
    return _rank(value) > 1 and value.get_partial_shape()[-2] != 1


def _rank(value: ov.Output) -> int:
    rank = value.get_partial_shape().rank
    return int(rank.get_length()) if rank.is_static else -1


def _constant(value: ov.Output) -> list[float] | None:
    node = value.get_node()
    return node.data.ravel().tolist() if node.get_type_name() == "Constant" else None
