"""Chooses the activation that turns outputs into scores. If it is ambiguous, the user must."""

from pixrelay.errors import ModelError
from pixrelay.model.contract import own_output_names
from pixrelay.model.facts import Observed
from pixrelay.model.info import ModelInfo
from pixrelay.tasks import task_of
from pixrelay.tasks.base import shapes_of
from pixrelay.tasks.classification import LOGIT_OR_QUANTITY, PROBABILITIES_OR_LOGITS


def with_scores(info: ModelInfo, observed: Observed) -> ModelInfo:
    """Decides by the first output that the task reads. Raises ModelError if that is ambiguous."""
    if info.scores:
        return info
    task = task_of(info)
    own = own_output_names(info.outputs, [spec.name for spec in observed.outputs])
    first, *_ = task.outputs_used(info, shapes_of(info.outputs)) or [""]
    scores, evidence = observed.scores.get(own.get(first, ""), ("softmax", "the default"))
    if scores is None and task.uses_scores:
        is_one_value = len(info.labels or ()) == 1
        raise ModelError(
            f"{evidence}; {LOGIT_OR_QUANTITY if is_one_value else PROBABILITIES_OR_LOGITS}"
        )
    return info.decided(evidence, scores=scores)
