"""Finds the resizing and normalising that an ONNX graph does itself, before its first layer."""

from dataclasses import replace

import numpy as np

from pixrelay.model.facts import Facts
from pixrelay.resolver.recipes import default_recipe
from pixrelay.tensors import DTYPES, FLOATS
from pixrelay_predictor.analysis.levels import GREYS, own_levels
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph, sources_of

_LAYERS = {
    *("Conv", "ConvInteger", "QLinearConv", "FusedConv"),
    *("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "QGemm", "FusedGemm"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
    "MeanVarianceNormalization",
    *("QuantizeLinear", "DynamicQuantizeLinear"),  # it rounds the first layer's input
}
_RESIZES = {"Resize", "Upsample"}


def with_graphs_preprocessing(facts: Facts, graph: OnnxGraph) -> Facts:
    """With a recipe that leaves out what the graph does itself."""
    if (recipe := default_recipe(facts)) is None:
        return facts
    arrives, resizes = _first_layers_input(graph)
    if arrives is None:
        return facts
    spec = facts.inputs[0]
    if spec.dtype in FLOATS:
        shape = (*map(abs, spec.shape[:-3]), *recipe.shape)
        flat = ({spec.name: np.full(shape, grey, DTYPES[spec.dtype])} for grey in GREYS)
        try:
            stem = graph.engine_for(arrives)
            levels = own_levels(*(stem.run(image, alone=True)[arrives] for image in flat))
        except RuntimeError:
            return replace(facts, recipe_problem="it fails on the default size: state its recipe")
        if levels:
            facts = facts.decided("the model normalises by itself", recipe=recipe.updated(levels))
    if resizes:
        return replace(facts, recipe_problem="it resizes each photo itself: state its recipe")
    return facts


def _first_layers_input(graph: OnnxGraph) -> tuple[str | None, bool]:
    """What that layer gets of the image, and whether it was resized on the way."""
    is_resized = {graph.inputs[0].name: False}  # for each value made of pixels
    for node in graph.nodes:
        sources = [value for value in sources_of(node) if value in is_resized]
        if sources and node.op_type in _LAYERS:
            return sources[0], is_resized[sources[0]]
        if sources and node.op_type != "Shape":
            resized = node.op_type in _RESIZES or any(is_resized[value] for value in sources)
            is_resized |= dict.fromkeys(filter(None, node.output), resized)
    return None, False
