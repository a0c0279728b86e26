"""Checks whether an architecture's default labels still apply with the user's weights."""

from dataclasses import replace

import torch

from pixrelay.model.facts import Facts
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, tensor_of

_IN_SAMPLE_PHOTO = {"espresso", "cup", "coffee mug"}
_LIKELIEST = 3


def with_proved_labels(facts: Facts, classifier: torch.nn.Module) -> Facts:
    """Keeps the labels only if they name what the classifier sees in the sample photo.

    A matching number of classes is no evidence, as a head is often retrained at its old size.
    """
    if not (facts.labels and facts.recipe):
        return facts
    image = torch.from_numpy(tensor_of(SAMPLE_PHOTO.read_bytes(), facts.recipe))
    with torch.no_grad():
        (logits,) = classifier.eval()(image[None])
    if len(logits) != len(facts.labels):
        return facts.decided("the weights have another number of classes", labels=None)
    if _IN_SAMPLE_PHOTO & {facts.labels[i] for i in logits.argsort(descending=True)[:_LIKELIEST]}:
        return facts.noting(labels="the architecture's, as the weights recognise the sample photo")
    facts = replace(facts, task=facts.task or "classification")  # its answers keep their form
    return facts.decided("nothing shows that the weights have the architecture's", labels=None)
