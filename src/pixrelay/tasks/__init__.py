"""A task makes a person's answer out of a model's outputs.

Each name in `settings.TaskName` has a file here, with a class of the same name.
"""

from importlib import import_module

from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.settings import TASKS, TaskName
from pixrelay.tasks.base import Task

TASK_CLASSES: dict[TaskName, type[Task]] = {
    name: getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
    for name in TASKS
}


def task_of(model: ModelInfo | Facts) -> type[Task]:
    return TASK_CLASSES.get(model.task or "raw", Task)  # a newer predictor may have other tasks
