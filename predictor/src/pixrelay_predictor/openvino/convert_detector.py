"""Converts a torchvision detector's backbone and heads, and proves each against torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino as ov

from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Tensors, joined
from pixrelay_predictor.analysis.photos import tensor_of, trial_photos, with_photo
from pixrelay_predictor.analysis.probing import difference, shapes_in
from pixrelay_predictor.openvino.capture import capture, has_script, reads_values
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError
from pixrelay_predictor.openvino.detector import Part, parts_in, side_by_side
from pixrelay_predictor.pytorch.detector_parts import (
    BOX_HEADS,
    HeadWithSeparateInputs,
    OnEngine,
    arrays_in,
    faster_pooling,
    nesting_of,
    parts_of,
    replace_parts,
    watching,
    with_rows,
)
from pixrelay_predictor.pytorch.detectors import detector_in
from pixrelay_predictor.pytorch.eager import Eager

_ROUNDING = 1e-3  # of a map's largest value; Winograd's form rounds more, in layer after layer


def graph_of_parts(eager: Eager) -> ov.Model:
    """Captures the parts as one graph, for `prove_parts` to check. Raises NotConvertibleError."""
    detector = detector_in(eager.model.module)
    if has_script(detector):
        raise NotConvertibleError("it is TorchScript, whose backbone can't be replaced")
    modules = parts_of(detector)
    calls: dict[str, tuple[Any, Any]] = {}
    with watching(modules, lambda path, given, result: calls.update({path: (given, result)})):
        eager.engine().run(eager.example(), alone=True)
    if "backbone" not in calls:
        raise NotConvertibleError("its code calls no backbone")
    parts = []
    for path, ((argument,), result) in calls.items():
        module = (
            HeadWithSeparateInputs(modules[path]) if isinstance(argument, list) else modules[path]
        )
        example = arrays_in(with_rows(argument) if path in BOX_HEADS else argument)
        if not eager.model.from_library and reads_values(module, example, or_selects=True):
            raise NotConvertibleError(f"the Python code of its {path} reads tensor values")
        has_free_sides = not (detector.transform.fixed_size or path in BOX_HEADS)
        shapes = [
            (-1, channels, *(-1 if has_free_sides else side for side in sides))
            for _, channels, *sides in shapes_in(example)
        ]
        graph = capture(module, example, shapes, trace=True)
        parts.append(Part(path, graph, nesting_of(result), shapes_in(example)))
    return side_by_side(parts)


def prove_parts(eager: Eager, conversion: Conversion, info: ModelInfo, photo: Path | None) -> None:
    """Compares each part with torch's while the detector runs. Raises NotConvertibleError.

    Comparing final boxes would prove less: there may be none, and rounding decides their ties.
    """
    detector = detector_in(eager.model.module)
    replacements = faster_pooling(detector) | {
        part.path: OnEngine(part.engine(conversion, most_copies=1), part.nesting)
        for part in parts_in(conversion.graph)
    }

    def compare(path: str, arguments: Any, result: Any) -> None:
        if path in BOX_HEADS and not len(arguments[0]):
            originals[path](with_rows(arguments[0]))  # which calls this again
        got = arrays_in(replacements[path](*arguments))
        if problem := difference(got, arrays_in(result), _ROUNDING):
            shape = [*shapes_in(arrays_in(arguments[0]))[0]]
            raise NotConvertibleError(f"its {path} disagrees with torch on {shape}: {problem}")

    with watching(originals := {p: detector.get_submodule(p) for p in replacements}, compare):
        for inputs in _photos(eager, info, photo):
            eager.engine().run(inputs, alone=True)
    if not eager.model.from_library:  # the user's code may reach into a part, and would then fail
        replace_parts(detector, replacements)
        try:
            eager.engine().run(eager.example(), alone=True)
        finally:
            replace_parts(detector, originals)


def _photos(eager: Eager, info: ModelInfo, photo: Path | None) -> Iterator[Tensors]:
    """The trial photos, in their own shapes or as a batch, to go beyond the captured example."""
    noise, recipe = eager.example(), info.recipe
    if recipe and recipe.varies:
        yield from (
            {name: tensor_of(each, recipe)[None] for name in noise} for each in trial_photos(photo)
        )
        return
    first, *others = (with_photo(noise, each, recipe) for each in trial_photos(photo))
    yield first
    yield from [joined(others)] if eager.facts.observed.batches else others
