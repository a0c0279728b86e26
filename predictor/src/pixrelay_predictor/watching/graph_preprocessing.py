"""Finds the resizing and normalising that an OpenVINO graph does itself, before its first layer."""

from dataclasses import replace

import numpy as np
import openvino as ov

from pixrelay.model.info import ModelInfo
from pixrelay.tensors import DTYPES, FLOATS
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.sources import ModelSource
from pixrelay_predictor.watching.levels import GREYS, own_levels

_LAYERS = {"Convolution", "GroupConvolution", "MatMul", "MVN", "BatchNormInference"}
_RESIZES = {"Interpolate", "AdaptiveAvgPool"}


def with_graphs_preprocessing(stated: ModelInfo, source: ModelSource, graph: ov.Model) -> ModelInfo:
    """With a recipe that leaves out what the graph does itself."""
    if (recipe := source.default_recipe(stated)) is None:
        return stated
    arrives, resizes = _way_to_first_layer(graph)
    if arrives is None:
        return stated
    spec = stated.inputs[0]
    if spec.dtype in FLOATS:
        stem = OpenVinoEngine(ov.Model([arrives], graph.get_parameters()), ["stem"], "FP32", None)
        shape = (*map(abs, spec.shape[:-3]), *recipe.shape)
        flat = ({spec.name: np.full(shape, grey, DTYPES[spec.dtype])} for grey in GREYS)
        try:
            levels = own_levels(*(stem.run(image, alone=False)["stem"] for image in flat))
        except RuntimeError:
            return replace(stated, recipe_problem="it fails on the default size: state its recipe")
        if levels:
            stated = stated.decided("the model normalises by itself", recipe=recipe.updated(levels))
    if resizes:
        return replace(stated, recipe_problem="it resizes each photo itself: state its recipe")
    return stated


def _way_to_first_layer(graph: ov.Model) -> tuple[ov.Output | None, bool]:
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
