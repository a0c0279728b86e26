"""Converts a text tower to OpenVINO, and proves it against its own library's vectors."""

import logging
from dataclasses import replace

from pixrelay_predictor.analysis.probing import Trial, disagreement
from pixrelay_predictor.engines.openvino_engine import gist
from pixrelay_predictor.openvino.artifact import OpenVinoArtifact
from pixrelay_predictor.openvino.capture import capture
from pixrelay_predictor.openvino.conversion import NotConvertibleError
from pixrelay_predictor.openvino.text_tower import OUTPUT, OpenVinoTexts
from pixrelay_predictor.pytorch.text_tower import TorchTexts

log = logging.getLogger(__name__)


def with_text_tower(
    photos: OpenVinoArtifact, texts: TorchTexts | None, name: str
) -> OpenVinoArtifact:
    """Adds the text tower, or leaves it out if it doesn't convert, so photos keep OpenVINO."""
    if not (texts and (tower := photos.facts.text_tower)):
        return photos
    try:
        photos.conversion = replace(photos.conversion, texts=_converted(texts, tower.max_tokens))
    except NotConvertibleError as error:
        log.warning("%s takes no texts on OpenVINO (%s); it does with --engine torch", name, error)
        photos.facts = replace(photos.facts, text_tower=None)
        photos.conversion = replace(photos.conversion, facts=photos.facts)
    return photos


def _converted(texts: TorchTexts, max_tokens: int) -> OpenVinoTexts:
    example = texts.trials[0].inputs
    shapes = [(-1, texts.tokenization.fixed_length or -1)] * len(example)
    try:
        graph = capture(texts.module, example, shapes, trace=False)
    except Exception as error:  # each family has its own code
        raise NotConvertibleError(f"it does not convert: {gist(error)}") from error
    converted = OpenVinoTexts.of_graph(graph, texts.tokenization, texts.vocabulary, max_tokens)
    trials = [
        Trial(each.inputs, {OUTPUT: v}) for each in texts.trials for v in each.outputs.values()
    ]
    try:
        problem = disagreement(converted.engine(), trials)
    except RuntimeError as error:
        problem = f"by failing: {gist(error)}"
    if problem:
        raise NotConvertibleError(f"it disagrees with torch {problem}")
    return converted
