"""A task turns a model's outputs into an answer: classes, boxes, a mask or a vector.

Each name in `settings.TaskName` has a file here, with a class of the same name.
"""

from importlib import import_module

from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.schema import Json
from pixrelay.settings import TASKS, TaskName
from pixrelay.tasks.base import Task
from pixrelay.tasks.zero_shot import ZeroShot

TASK_CLASSES: dict[TaskName, type[Task]] = {
    name: getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
    for name in TASKS
}


def task_of(model: ModelInfo | Facts) -> type[Task]:
    return TASK_CLASSES.get(model.task or "raw", Task)  # a newer predictor may have other tasks


def parameters_of(model: ModelInfo) -> list[Json]:
    """The options that this model reads, as OpenAPI declares them."""
    return [*task_of(model).parameters, *(ZeroShot.parameters if model.text_tower else ())]
