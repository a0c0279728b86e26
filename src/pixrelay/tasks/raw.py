"""Each image's answer is its row of the model's outputs."""

from pixrelay.tasks.base import Task


class Raw(Task):
    evidence = "nothing shows another"
