"""Finds the outputs of an ONNX graph that a softmax or a sigmoid makes."""

from pixrelay_predictor.analysis.onnx_graph import OnnxGraph

# The quantized ones are ONNX Runtime's.
_SQUASHES = {"Softmax", "Sigmoid", "Exp", "QLinearSoftmax", "QLinearSigmoid"}
_REQUANTIZES = {"QuantizeLinear", "DequantizeLinear"}


def is_squashed_in(graph: OnnxGraph, output: str) -> bool:
    """Whether nothing but the results of a softmax or a sigmoid make this output."""
    values = [output]
    for value in values:
        if (node := graph.producers.get(value)) is None or node.op_type in ("Log", "LogSoftmax"):
            return False
        if node.op_type in _SQUASHES:
            continue
        sources = [each for each in node.input if _is_data(graph, each)]
        sources = node.input[:1] if node.op_type in _REQUANTIZES else sources
        if not sources:
            return False
        values += [each for each in dict.fromkeys(sources) if each not in values]
    return True


def _is_data(graph: OnnxGraph, value: str) -> bool:
    is_number = not graph.varies(value) and graph.shape(value) in ((), (1,))
    return bool(value) and graph.may_be_real(value) and not is_number
