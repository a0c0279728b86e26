"""Finds the resizing and normalising that a model does itself, before its first layer."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay.tensors import Array
from pixrelay_predictor.analysis.levels import Shown, after_batch_norm, shown_by, with_shown
from pixrelay_predictor.analysis.torch_operations import LAYER, Operation, StopRun, TensorSet, watch

Size = tuple[int, int]

_LAYER = re.compile(rf"{LAYER.pattern}|_norm")
_RESIZE = re.compile(r"upsample|adaptive_avg_pool")
_TEMPLATE = re.compile(r"^new_|_like$|_as$")  # these take a shape or a type, and no pixels
_PHOTOS = ((330, 440), (700, 525))  # no model's size, and distinct if rounded to multiples of 64


@dataclass
class _Trace:
    """What happens to one image before the first layer."""

    resize: str = ""  # the operation, if there is one
    resized_from: Size | None = None
    resized_to: Size | None = None
    resized_values: int = 0
    by_factor: bool = False
    arrives: torch.Tensor | None = None
    statistics: list[Array] = field(default_factory=list)  # of that layer, if it is a batch norm
    # These two describe the whole run, and matter only if the model resizes.
    sizes_made: set[Size] = field(default_factory=set)  # each from the image itself
    uses_unresized: bool = False


def with_own_preprocessing(
    facts: Facts, recipe: Recipe, spec: TensorSpec, module: torch.nn.Module, example: torch.Tensor
) -> Facts:
    """Gives the facts the default `recipe`, minus the steps that the model does itself."""
    shown = _shown(module, example, recipe)
    free = not facts.inputs or -1 in spec.shape[-3:]
    if any(type(part).__name__ == "GeneralizedRCNNTransform" for part in module.modules()):
        geometry = None  # it takes any size, and gives its boxes in the pixels of its input
    else:
        geometry = _geometry(module, example, recipe, free)
    if geometry and "resize" in geometry and recipe.mode != "crop":
        geometry = None  # it crops, so its boxes or its map would not cover the tensor
    if geometry is None:
        problem = "it resizes each photo itself, in a way that no recipe of one size can feed"
        facts = replace(facts, recipe_problem=problem)
    if recipe.updated(geometry or {}).size != recipe.size and not facts.inputs:
        any_size = TensorSpec("FP32", (-1, 3, -1, -1))  # tensors of the default size still fit
        facts = replace(facts, inputs=(any_size,))
    return with_shown(facts, recipe, spec, shown, geometry or {})


def _shown(module: torch.nn.Module, example: torch.Tensor, recipe: Recipe) -> Shown:
    traces = []

    def stem(pixel: Array) -> Array | None:
        traces.append(_trace(module, example.new_tensor(pixel).expand_as(example).contiguous()))
        arrives = traces[-1].arrives
        return None if arrives is None else _array(arrives)

    shown = shown_by(stem, recipe, takes_bytes=not example.is_floating_point())
    is_hinted = traces[0].statistics and example.is_floating_point()
    return after_batch_norm(shown, *traces[0].statistics) if is_hinted else shown


def _geometry(
    module: torch.nn.Module, example: torch.Tensor, recipe: Recipe, free: bool
) -> dict[str, Any] | None:
    """For a model that resizes, the recipe fields that show it what the whole photo would.

    Returns {} if the default recipe will do, and None if no recipe of one size will.
    """

    def trace_of(size: Size) -> _Trace:
        shape = recipe.updated({"size": size}).shape
        return _trace(module, example.new_ones((*example.shape[:-3], *shape)))

    sizes: tuple[Size, ...] = _PHOTOS
    traces = [trace_of(size) for size in sizes if free]
    if not traces or any(trace.arrives is None for trace in traces):
        sizes, traces = (recipe.size,), [trace_of(recipe.size)]
    first, last = traces[0], traces[-1]
    if not (first.resized_to and last.resized_to) or first.arrives is None or last.arrives is None:
        return {}
    if first.uses_unresized:
        return {}  # the resized copy feeds only a branch
    # A fixed-size program can't be tried at two sizes, but its resize operation names any factor.
    if not set(first.resized_to) & set(last.resized_to) or (first.by_factor and len(traces) == 1):
        return {}  # it resizes by a factor, which is part of the network and not preprocessing
    if first.resized_from != sizes[0] or first.arrives.shape != last.arrives.shape:
        return None
    if len(traces) > 1 and len(first.sizes_made) > 1:
        return None
    kind = next((name for name in ("bicubic", "nearest") if name in first.resize), "bilinear")
    size = first.resized_to if len(traces) > 1 else recipe.size
    crops = first.arrives.numel() < first.resized_values
    if first.resized_to != last.resized_to:  # it keeps the aspect ratio, then crops or pads
        if min(first.resized_to) != min(last.resized_to) or not crops:
            return None
        return {"size": min(size), "resize": min(size), "interpolation": kind}
    if crops and len(traces) == 1:
        return {"resize": min(size), "interpolation": kind}
    return {"size": size, "mode": "squash", "interpolation": kind}


def _trace(module: torch.nn.Module, image: torch.Tensor) -> _Trace:
    trace, from_image, unresized = _Trace(), TensorSet(), TensorSet()
    from_image.set([image], True)
    unresized.set([image], True)

    def notice(operation: Operation) -> None:
        resizes, is_layer = _RESIZE.search(operation.name), _LAYER.search(operation.name)
        inputs = operation.inputs
        if _TEMPLATE.search(operation.name):
            inputs = inputs[:1] if operation.name.endswith("_as") else []
        source = next((tensor for tensor in inputs if tensor in from_image), None)
        takes_unresized = any(tensor in unresized for tensor in inputs)
        from_image.set(operation.outputs, source is not None)
        unresized.set(operation.outputs, takes_unresized and not resizes)
        if resizes and takes_unresized:
            trace.sizes_made.add(_size(operation.outputs[0]))
        if source is not None and trace.arrives is None:
            if resizes:
                trace.resize, trace.resized_to = operation.name, _size(operation.outputs[0])
                trace.resized_values = operation.outputs[0].numel()
                trace.by_factor = any(map(operation.arguments.get, ("scales_h", "scale_factors")))
                trace.resized_from = trace.resized_from or _size(source)
            elif is_layer:
                trace.arrives = (
                    source.dequantize() if source.is_quantized else source.to_dense()
                ).clone()
                kept = [operation.arguments.get(name) for name in ("running_mean", "running_var")]
                trace.statistics = [_array(each) for each in kept if each is not None]
        if is_layer and takes_unresized:
            trace.uses_unresized = True
            raise StopRun

    outputs = watch(module, [image], notice).values()
    trace.uses_unresized |= any(isinstance(t, torch.Tensor) and t in unresized for t in outputs)
    return trace


def _array(tensor: torch.Tensor) -> Array:
    return tensor.double().numpy(force=True)


def _size(images: torch.Tensor) -> Size:
    return images.shape[-2], images.shape[-1]
