"""Shows what a smaller input would give a detector or a segmenter. It writes nothing."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace

import yaml

from pixrelay.errors import PixrelayError, StartupError
from pixrelay.model.overrides import TensorEdit
from pixrelay.tasks import task_of
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.loading import load
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.optimize.judge import Judge
from pixrelay_predictor.spec import ModelSpec

_SCALES = (0.75, 0.5)
_STRIDE = 32  # most backbones need their sides to be multiples of it
_PHOTOS = 48


def smaller_sizes(judge: Judge, build: Conversion, spec: ModelSpec) -> Iterator[str]:
    """The lines of a table."""
    own, photos = judge.recipe.size, judge.held_out[:_PHOTOS]
    if not task_of(judge.info).is_spatial or min(own) < 4 * _STRIDE:
        return
    is_free = -1 in judge.recipe.sides_in(tuple(build.inputs[0].shape))
    yield (
        f"A smaller input, {'with this build' if is_free else 'in FP32'}, against FP32 at "
        f"{own[0]} x {own[1]} on {len(photos)} held-out photos. To write one, add its flag:"
    )
    for scale in _SCALES:
        size = [round(side * scale / _STRIDE) * _STRIDE for side in own]
        try:
            shown = judge.album.again(photos, judge.recipe.updated({"size": size}))
            smaller = build if is_free else _converted_at(size, spec)
            *_, score = judge.scores(smaller, photos, f"Trying {size[0]} x {size[1]}", shown)
        except (PixrelayError, StartupError, RuntimeError) as error:
            yield f"  The model doesn't take {size[0]} x {size[1]}: {gist(error)}"
            return
        figures = f"speed-up {score.speed_up:.2f}x, agreement {score.agreement.value:.3f}"
        yield f"  {_flag(size, spec):34}  {figures}"


def _converted_at(size: list[int], spec: ModelSpec) -> Conversion:
    edits = (*spec.overrides.edits, TensorEdit(None, None, {"size": size}, "--recipe", "--recipe"))
    artifact = load(replace(spec, overrides=replace(spec.overrides, edits=edits))).artifact
    assert isinstance(artifact, OpenVinoArtifact)  # as it was at its own size
    return artifact.conversion


def _flag(size: list[int], spec: ModelSpec) -> str:
    """The --recipe flag for this size, including the fields of the user's own --recipe."""
    given = [edit.recipe for edit in spec.overrides.edits if edit.source == "--recipe"]
    fields = (given[0] or {}) if given else {}
    text = yaml.safe_dump(fields | {"size": size}, default_flow_style=True, width=math.inf)
    return f"--recipe {shlex.quote(text.strip())}"
