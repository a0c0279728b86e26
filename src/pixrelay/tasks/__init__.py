"""A task makes a person's answer out of a model's outputs. Each has a file of its own."""

from pixrelay.model.info import ModelInfo
from pixrelay.settings import TaskName
from pixrelay.tasks.classification import Classification
from pixrelay.tasks.detection import Detection
from pixrelay.tasks.embedding import Embedding
from pixrelay.tasks.raw import Task
from pixrelay.tasks.segmentation import Segmentation

TASKS: dict[TaskName, type[Task]] = {
    "raw": Task,
    "classification": Classification,
    "detection": Detection,
    "segmentation": Segmentation,
    "embedding": Embedding,
}


def task_of(info: ModelInfo) -> type[Task]:
    return TASKS.get(info.task, Task)  # a newer predictor may publish one that we lack
