"""Describes a pipeline, and checks that its two models suit it. These functions are pure."""

import difflib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pixrelay.errors import StartupError, quoted
from pixrelay.model.config_file import Section
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import NO_REGIONS, ModelInfo
from pixrelay.model.pipelines import Pipeline
from pixrelay.protocol.request import ANSWERS_OUTPUT
from pixrelay.settings import TaskName

# The key under which each box gets the second model's answer, by that model's task.
ANSWER_KEYS: dict[TaskName, str] = {"classification": "classes", "embedding": "embedding"}
_OWN_KEYS = {"pipeline", "tile", "overlap", "preprocess", "version"}


class Member(NamedTuple):
    """One of a pipeline's two models."""

    info: ModelInfo
    version: str  # to ask for; empty if the model has no choice of versions

    def __str__(self) -> str:
        return f"{self.info.name}/{self.version or self.info.version}".rstrip("/")


def pipeline_in(name: str, sections: Sequence[Section], version: str = "1") -> ModelInfo | None:
    """The pipeline that these sections define, if they define one."""
    if not (defined := [section.keys.pipeline for section in sections if section.keys.pipeline]):
        return None
    info = ModelInfo(
        name,
        "detection",
        inputs=(TensorSpec("BYTES", (-1,), name="image"),),
        outputs=(TensorSpec("BYTES", (-1,), name=ANSWERS_OUTPUT),),
        platform="pipeline",
        versions=(version,),
        pipeline=defined[-1],
    )
    return with_sections(info, sections)


def with_sections(info: ModelInfo, sections: Sequence[Section]) -> ModelInfo:
    """Applies a pipeline's own sections. What all models share reaches it through its detector."""
    for section in (each for each in sections if not each.is_shared):
        for key in section.keys.model_dump(exclude=_OWN_KEYS, exclude_none=True):
            raise StartupError(
                f"{section.file}: {info.name} is a pipeline, which has no {key}; "
                "set that for one of its models"
            )
        info = replace(info, tiling={**info.tiling, **section.keys.tiling})
    return info


def with_members(info: ModelInfo, detector: Member, second: Member) -> ModelInfo:
    both = ascii([(str(each), each.info.fingerprint) for each in (detector, second)])
    return replace(
        info,
        members=(str(detector), str(second)),
        labels=detector.info.labels,
        digest=f"sha256:{hashlib.sha256(both.encode()).hexdigest()}",
    )


def mismatch(
    pipeline: Pipeline, detector: ModelInfo, second: ModelInfo, *, share_a_hook: bool
) -> str | None:
    """Says why these models can't run the pipeline, if they can't.

    A hook that all models share runs once, round the pipeline. A model's own could not run at all.
    """
    for key, model, tasks in ("detect", detector, ["detection"]), ("then", second, [*ANSWER_KEYS]):
        if problem := _unfit(model, tasks, share_a_hook):
            return f"{key}: {model.name} {problem}"
    for wanted in pipeline.classes or ():
        if not _indexes_of(wanted, detector):
            return (
                f"classes: {detector.name} has no class {quoted(wanted)}; {_hint(wanted, detector)}"
            )
    return None


def kept_classes(pipeline: Pipeline, detector: ModelInfo) -> set[int]:
    """The indexes of the classes whose boxes are kept. Empty if all are."""
    return {index for wanted in pipeline.classes or () for index in _indexes_of(wanted, detector)}


def _unfit(model: ModelInfo, tasks: Sequence[str], share_a_hook: bool) -> str | None:
    if model.pipeline:
        return "is a pipeline itself"
    if model.task not in tasks:
        return f"has the task {model.task}, and it needs {' or '.join(tasks)}"
    if model.has_custom_io and not share_a_hook:
        return (
            "has a hook of its own, which a pipeline can't run on its tiles or crops; "
            "give the pipeline a hook instead"
        )
    return None if model.takes_regions else NO_REGIONS


def _indexes_of(wanted: str, detector: ModelInfo) -> list[int]:
    """A label counts in any letter case, unless one is spelt exactly so."""
    if not (labels := detector.labels):
        return [int(wanted)] if wanted.isdecimal() else []
    exact = [index for index, label in enumerate(labels) if label == wanted]
    return exact or [i for i, label in enumerate(labels) if label.casefold() == wanted.casefold()]


def _hint(wanted: str, detector: ModelInfo) -> str:
    if not detector.labels:
        return "it has no labels, so give the class's index"
    if wanted.isdecimal() and int(wanted) < len(detector.labels):
        return f"give its label, as class {wanted} is {quoted(detector.labels[int(wanted)])}"
    if "," in wanted:
        return "write several as a list, such as [cat, dog]"
    nearest = difflib.get_close_matches(wanted, dict.fromkeys(detector.labels), cutoff=0)
    return f"the nearest are {', '.join(map(quoted, nearest))}"
