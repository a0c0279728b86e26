"""Finds the resizing and normalising that an ONNX graph does itself, before its first layer."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from pixrelay.model.facts import Facts
from pixrelay.resolver.recipes import default_recipe
from pixrelay.tensors import DTYPES, Array
from pixrelay_predictor.analysis.levels import after_batch_norm, shown_by, with_shown
from pixrelay_predictor.analysis.onnx_graph import OnnxGraph, sources_of
from pixrelay_predictor.analysis.onnx_scores import LAYERS

_LAYERS = {
    *LAYERS,
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"),
    "MeanVarianceNormalization",
    *("QuantizeLinear", "DynamicQuantizeLinear"),  # it rounds the first layer's input
}
_RESIZES = {"Resize", "Upsample"}


def with_graphs_preprocessing(facts: Facts, graph: OnnxGraph) -> Facts:
    """With a recipe that leaves out what the graph does itself."""
    if (recipe := default_recipe(facts)) is None:
        return facts
    if not (first := _first_layer(graph)):
        return facts
    (layer, arrives, resizes), spec = first, facts.inputs[0]
    shape = (*map(abs, spec.shape[:-3]), *recipe.shape)

    def stem(pixel: Array) -> Array:
        image = np.full(shape, pixel, DTYPES[spec.dtype])
        return engine.run({spec.name: image}, alone=True)[arrives]

    try:
        engine = graph.engine_for(arrives)
        shown = shown_by(stem, recipe, takes_bytes=spec.dtype == "UINT8")
    except RuntimeError:
        return replace(facts, recipe_problem="it fails on the default size")
    if layer.op_type == "BatchNormalization" and spec.dtype != "UINT8":
        mean, variance = map(graph.constant, layer.input[3:])
        if mean is not None and variance is not None:
            shown = after_batch_norm(shown, mean, variance)
    facts = with_shown(facts, recipe, spec, shown, {})
    if resizes:
        return replace(facts, recipe_problem="it resizes each photo itself")
    return facts


def _first_layer(graph: OnnxGraph) -> tuple[NodeProto, str, bool] | None:
    """The first layer, its image input, and whether the image was resized before that."""
    is_resized = {graph.inputs[0].name: False}  # for each value computed from the image
    for node in graph.nodes:
        sources = [value for value in sources_of(node) if value in is_resized]
        if sources and node.op_type in _LAYERS:
            return node, sources[0], is_resized[sources[0]]
        if sources and node.op_type != "Shape":
            resized = node.op_type in _RESIZES or any(is_resized[value] for value in sources)
            is_resized |= dict.fromkeys(filter(None, node.output), resized)
    return None
