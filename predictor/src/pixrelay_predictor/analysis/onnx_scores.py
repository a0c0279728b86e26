"""Finds whether an ONNX output is squashed (by a softmax or sigmoid) or plain (from a layer)."""

from pixrelay_predictor.analysis.onnx_graph import OnnxGraph

# The quantized ones are ONNX Runtime's.
_SQUASHES = {"Softmax", "Sigmoid", "HardSigmoid", "Exp", "QLinearSoftmax", "QLinearSigmoid"}
_REQUANTIZES = {"QuantizeLinear", "DequantizeLinear"}
_LOGARITHMS = {"Log", "LogSoftmax"}  # these make logits again
LAYERS = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv"),
    *("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "QGemm", "FusedGemm"),
}
# These move, scale or average logits, and leave them logits.
_KEEP_LOGITS = {
    *("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Gather", "Slice", "Split", "Concat", "Expand", "Resize", "Upsample", *_REQUANTIZES),
    *("Add", "QLinearAdd", "Sub", "Mul", "Div", "Sum", "Mean", "ReduceSum", "ReduceMean"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "LayerNormalization"),
}


def is_squashed_in(graph: OnnxGraph, output: str) -> bool:
    """Whether this output is computed only from the results of a softmax or a sigmoid."""
    values = [output]
    for value in values:
        if (node := graph.producers.get(value)) is None or node.op_type in _LOGARITHMS:
            return False
        if node.op_type in _SQUASHES:
            continue
        sources = [each for each in node.input if _is_data(graph, each)]
        sources = node.input[:1] if node.op_type in _REQUANTIZES else sources
        if not sources:
            return False
        values += [each for each in dict.fromkeys(sources) if each not in values]
    return True


def is_plain_in(graph: OnnxGraph, output: str) -> bool:
    """Whether this output comes from a layer, with no activation or limit after it."""
    values = [output]
    for value in values:
        if (node := graph.producers.get(value)) is None or node.op_type in _LOGARITHMS:
            continue
        sources = [each for each in dict.fromkeys(node.input) if graph.varies(each)]
        if node.op_type in _KEEP_LOGITS:
            values += [each for each in sources if each not in values]
        # A layer that reads probabilities may be their weighted mean, and so give no logits.
        elif node.op_type not in LAYERS or any(is_squashed_in(graph, each) for each in sources):
            return False
    return True


def _is_data(graph: OnnxGraph, value: str) -> bool:
    is_number = not graph.varies(value) and graph.shape(value) in ((), (1,))
    return bool(value) and graph.may_be_real(value) and not is_number
