"""What was decided for a model and why, in words, for the log and for `pixrelay check`."""

from typing import NamedTuple

from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import WEIGHTS_OPTIONS
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import handler
from pixrelay.tasks import task_of

_FIRST_LABELS = 3
# A TorchServe handler, or a hook with `process`. Their code makes all the other decisions.
_PLATFORMS_OF_CODE = handler.PLATFORM, "python"


class Decision(NamedTuple):
    subject: str
    value: str
    origin: str
    setting: str  # the flag that changes it

    def __str__(self) -> str:
        change = "" if self.origin.startswith("--") else f"; {self.setting} changes it"
        return f"{self.subject}: {self.value} ({self.origin}{change})"


def decisions(info: ModelInfo) -> list[Decision]:
    tiles = [Decision(key, text, "its config", "--config") for key, text in info.tiling.items()]
    if pipeline := info.pipeline:
        keys = pipeline.model_dump(mode="json", exclude_defaults=True)
        steps = ", ".join(f"{key} {value}" for key, value in keys.items())
        return [Decision("pipeline", steps, "its config", "--config"), *tiles]
    origin = info.origins.get
    engine = f"{info.platform} on {device}" if (device := origin("device")) else info.platform
    if info.platform in _PLATFORMS_OF_CODE:
        return [Decision("engine", engine, "the model is code", "--model")]
    made = [Decision("engine", engine, origin("engine", "the default"), "--engine")]
    if weights := origin("weights"):
        made.append(Decision("weights", weights, origin("weights_key", ""), "--weights-key"))
    for key in WEIGHTS_OPTIONS:
        if value := origin(key):
            made.append(Decision(key, value, origin(f"{key}_reason", "as stored"), "--config"))
    unstated = "the default, as the model states none" if info.recipe else "it takes no images"
    made += [
        Decision("recipe", _recipe(info.recipe), origin("recipe", unstated), "--recipe"),
        Decision("task", info.task, origin("task", "the model states it"), "--task"),
    ]
    if task_of(info).uses_scores:
        made.append(scores_of(info))
    if layout := task_of(info).is_spatial and info.box_layout:
        made.append(Decision("box_layout", layout, origin("box_layout", "its outputs"), "--config"))
    if details := task_of(info).is_spatial and info.box_details:
        parts = ["a mask"] if details.masks else []
        parts += (f"{len(names)} keypoints" for names in details.keypoints[:1])
        reason = origin("box_details", "its outputs")
        made.append(Decision("each box has", " and ".join(parts), reason, "--model"))
    if template := origin("texts"):
        made.append(Decision("texts", repr(template), "it is a zero-shot classifier", "--labels"))
    if tower := info.text_tower:
        made.append(
            Decision("texts", f"up to {tower.max_tokens} tokens", "its text tower", "--model")
        )
    labels = _labels(info.labels or ())
    return [
        *made,
        *tiles,
        Decision("labels", labels, origin("labels", "it states none"), "--labels"),
    ]


def scores_of(info: ModelInfo) -> Decision:
    if info.scores is None:
        by_row = (
            "softmax once a value lies outside 0 to 1, none for rows that add up to 1, "
            "else an error"
        )
        return Decision("scores", by_row, "the predictor doesn't say", "--scores")
    return Decision("scores", info.scores, info.origins.get("scores", "the default"), "--scores")


def _recipe(recipe: Recipe | None) -> str:
    if recipe is None:
        return "none"
    always = {"size", "mode", "interpolation", "mean", "std"}
    unusual = recipe.model_dump(exclude_defaults=True).keys()
    fields = recipe.model_dump(mode="json", include=always | unusual)
    return ", ".join(f"{name} {value}" for name, value in fields.items())


def _labels(labels: tuple[str, ...]) -> str:
    shown = ", ".join(map(repr, labels[:_FIRST_LABELS]))
    more = len(labels) - _FIRST_LABELS
    return f"{shown} and {more} more" if more > 0 else shown or "none"
