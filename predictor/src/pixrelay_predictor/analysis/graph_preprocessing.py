"""Finds the resizing and normalising that an OpenVINO graph does itself, before its first layer."""

from dataclasses import replace

import numpy as np
import openvino as ov

from pixrelay.model.facts import Facts
from pixrelay.resolver.recipes import default_recipe
from pixrelay.tensors import DTYPES, FLOATS
from pixrelay_predictor.analysis.levels import GREYS, own_levels
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine

_LAYERS = {"Convolution", "GroupConvolution", "MatMul", "MVN", "BatchNormInference"}
_RESIZES = {"Interpolate", "AdaptiveAvgPool"}


def with_graphs_preprocessing(facts: Facts, graph: ov.Model) -> Facts:
    """With a recipe that leaves out what the graph does itself."""
    if (recipe := default_recipe(facts)) is None:
        return facts
    arrives, resizes = _first_layers_input(graph)
    if arrives is None:
        return facts
    spec = facts.inputs[0]
    if spec.dtype in FLOATS:
        stem = OpenVinoEngine(ov.Model([arrives], graph.get_parameters()), ["stem"], "FP32", None)
        shape = (*map(abs, spec.shape[:-3]), *recipe.shape)
        flat = ({spec.name: np.full(shape, grey, DTYPES[spec.dtype])} for grey in GREYS)
        try:
            levels = own_levels(*(stem.run(image, alone=False)["stem"] for image in flat))
        except RuntimeError:
            return replace(facts, recipe_problem="it fails on the default size: state its recipe")
        if levels:
            facts = facts.decided("the model normalises by itself", recipe=recipe.updated(levels))
    if resizes:
        return replace(facts, recipe_problem="it resizes each photo itself: state its recipe")
    return facts


def _first_layers_input(graph: ov.Model) -> tuple[ov.Output | None, bool]:
    """What that layer gets of the image, and whether it was resized on the way."""
    is_resized = {graph.get_parameters()[0].output(0): False}  # for each value made of pixels
    for node in graph.get_ordered_ops():
        kind = node.get_type_name()
        sources = [value for value in node.input_values() if value in is_resized]
        if sources and kind in _LAYERS:
            return sources[0], is_resized[sources[0]]
        if sources and kind != "ShapeOf":
            resized = kind in _RESIZES or any(is_resized[value] for value in sources)
            is_resized |= dict.fromkeys(node.outputs(), resized)
    return None, False
