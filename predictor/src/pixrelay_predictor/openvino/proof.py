"""Checks that the graph that will serve, with its rewrites, answers as its reference does.

The reference is torch or ONNX Runtime. "Proved" means that the two agreed on every trial.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pixrelay.errors import StartupError
from pixrelay.imaging.geometry import place
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import own_output_names
from pixrelay.model.info import ModelInfo
from pixrelay_predictor.analysis.photos import tensor_of, trial_photos, with_photo
from pixrelay_predictor.analysis.probing import (
    ROUNDING,
    Trial,
    among_others,
    answers_vary,
    attempt,
    disagreement,
    sample,
)
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.openvino.conversion import Conversion, NotConvertibleError

log = logging.getLogger(__name__)

COARSE_ROUNDING = 0.02  # in low precision, another order of summing can shift a value by a step
_DETR_ROUNDING = 1e-3  # its decoder magnifies FP32's rounding errors to about 1e-4
_OBLONG_SIZES = ((288, 384), (352, 256))
_MANY_ROWS = 8


def served_part(conversion: Conversion, info: ModelInfo) -> Conversion:
    names = own_output_names(info.outputs, conversion.output_names)
    return conversion.with_only_outputs(names.values())


def proved(
    conversion: Conversion, info: ModelInfo, trials: Sequence[Trial], reference: str, *, asked: bool
) -> tuple[Conversion, OpenVinoEngine]:
    """Returns the graph for the served outputs, with the rewrites that pass, and its FP32 engine.

    `trials` were run on the engine that `reference` names. `asked` says that the user chose
    OpenVINO. Raises NotConvertibleError.
    """
    served = served_part(conversion, info)
    names = served.output_names
    trials = [Trial(each.inputs, {name: each.outputs[name] for name in names}) for each in trials]
    if not (asked or answers_vary(trials)):
        raise NotConvertibleError(
            "every trial got the same answer, which proves nothing; if it takes photos, state a "
            "trial_photo in --config that it finds something in"
        )
    rounding = _DETR_ROUNDING if "pred_boxes" in names else ROUNDING
    rounding = COARSE_ROUNDING if served.quantization else rounding
    for rewrites in dict.fromkeys([served.possible_rewrites(), ()]):
        candidate = replace(served, rewrites=rewrites)
        engine = candidate.engine()
        if not (problem := disagreement(candidate.for_any_rows(engine), trials, rounding, info)):
            return candidate, engine
        log.debug("with the rewrites %s, %s disagrees %s", list(rewrites), info.name, problem)
    raise NotConvertibleError(f"it disagrees with {reference} {problem}")


def with_proved_rewrites(
    served: Conversion, info: ModelInfo, plain: OpenVinoEngine | None
) -> tuple[Conversion, OpenVinoEngine | None]:
    """Checks the rewrites for an older folder, or one that serves only some of its outputs.

    Its graph was compared with the original when it was written, and is now the reference.
    """
    if not served.possible_rewrites():
        return replace(served, rewrites=()), plain
    plain, noise = plain or served.engine(), served.sample()
    trials = [attempt(plain, with_photo(noise, each, info.recipe)) for each in trial_photos()]
    return proved(served, info, trials, "itself", asked=True)


def further_trials(
    reference: Engine, info: ModelInfo, conversion: Conversion, first: Trial, photo: Path | None
) -> Iterator[Trial]:
    """The extra trials that a conversion needs: a larger batch, and other image sizes."""
    observed = conversion.facts.observed
    takes_any_rows = observed.batches and not conversion.fixed_rows
    if takes_any_rows and (observed.max_rows or _MANY_ROWS) >= _MANY_ROWS:
        yield attempt(reference, among_others(first.inputs, _MANY_ROWS))
    # Code that resizes its input may branch on the photo's shape, and a graph would freeze that.
    if info.recipe and -1 in (spec := info.inputs[0]).shape[-3:]:
        image, *others = conversion.sample_shapes
        for picture, sides in _other_sizes(info.recipe, [*trial_photos(photo)]):
            free = zip(spec.shape[-3:], sides, image[-3:], strict=True)
            shape = (*image[:-3], *(side if own == -1 else old for own, side, old in free))
            inputs = with_photo(sample(info.inputs, (shape, *others)), picture, info.recipe)
            with suppress(StartupError):  # the reference refuses this size
                yield attempt(reference, inputs)


def _other_sizes(recipe: Recipe, photos: list[bytes]) -> Iterator[tuple[bytes, tuple[int, ...]]]:
    """A photo, and the shape of the tensor to show it in."""
    for size in _OBLONG_SIZES:
        yield photos[0], recipe.shape_at(*size)
    if recipe.varies:  # sides that no stride divides, and then those that real photos get
        odd = place((237, 301), 1, recipe.updated({"size": (237, 301)})).tensor[::-1]
        yield photos[0], recipe.shape_at(*odd)
        yield from ((photo, tensor_of(photo, recipe).shape) for photo in photos[:2])
