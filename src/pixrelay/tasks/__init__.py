"""One file for each task, named after it, with a class called `TASK`."""

from importlib import import_module

from pixrelay.model.info import ModelInfo
from pixrelay.settings import TASKS
from pixrelay.tasks.task import Task

_BY_NAME: dict[str, type[Task]] = {name: import_module(f"{__name__}.{name}").TASK for name in TASKS}


def task_of(info: ModelInfo) -> type[Task]:
    return _BY_NAME.get(info.task, _BY_NAME["raw"])  # a newer predictor may publish another
