"""What wins over what, as a table. No model is run."""

from dataclasses import replace
from pathlib import Path

import pytest

from pixrelay import TensorSpec
from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.config_file import FileKeys, Section, parse_config
from pixrelay.model.facts import Facts, Observed
from pixrelay.model.overrides import read_overrides
from pixrelay.resolver import resolve
from pixrelay.settings import DescriptionSettings

AB = ("a", "b")
FIT = Recipe(mode="fit", size=(800, 1333))


def giving(scores=None, **shapes):
    outputs = tuple(TensorSpec("FP32", [-1, *shape], name=name) for name, shape in shapes.items())
    return Facts(observed=Observed(outputs, True, scores=scores or {}))


LOGITS = giving(logits=[2])
CLASSIFIER = replace(LOGITS, labels=AB)
CHANCES = giving({"chances": ("none", "a sigmoid")}, logits=[2], chances=[2])
ONE_CLASS = giving({"seen": ("sigmoid", ""), "out": ("none", "")}, seen=[1], out=[1, 9, 9])
BACKBONE = giving(last_hidden_state=[9, 4], pooler_output=[4])
MAP = giving(out=[2, 56, 56])
QUERIES = giving(logits=[9, 3], pred_boxes=[9, 4], hidden=[9, 8])
DETR = replace(QUERIES, task="detection", box_layout="detr", labels=AB, recipe=FIT)
OWN_LEVELS = replace(MAP, recipe=Recipe(mean=0, std=1))
TWO_INPUTS = replace(
    LOGITS, inputs=(TensorSpec("FP32", [-1, 3, 640, 640]), TensorSpec("INT64", [-1, 2]))
)
NO_RECIPE = replace(LOGITS, recipe_problem="no recipe matches")


def resolved(facts, *configs, **flags):
    """A model that has no other recipe gets ImageNet's. test_recipe_rule.py has the rest."""
    sections = [Section(parse_config(text, FileKeys, "c"), Path("c")) for text in configs]
    settings = DescriptionSettings(recipe="imagenet", **flags)
    return resolve("m", facts, read_overrides(sections, settings, is_only_model=False))


def case(facts, *configs, flags=None, **expected):
    return pytest.param(facts, configs, flags or {}, expected, id=f"{configs} {flags} {expected}")


@pytest.mark.parametrize(
    ("facts", "configs", "flags", "expected"),
    [
        # The task follows from the model, and only where the evidence is clear.
        case(LOGITS, task="raw"),
        case(CLASSIFIER, task="classification"),
        case(LOGITS, "labels: [a, b]", task="classification", labels=AB),
        case(BACKBONE, task="embedding", served=["pooler_output"]),
        case(giving(image_embeds=[4]), task="embedding"),
        case(giving(logits=[2], embedding=[4]), task="raw", served=["logits", "embedding"]),
        case(giving(score=[1], embedding=[4]), task="raw"),
        case(giving(mask=[1, 9, 9], embedding=[4]), task="raw"),
        case(replace(giving(logits=[3]), labels=AB), task="raw", labels=None),
        case(replace(giving(logits=[3]), labels=AB), "task: raw", labels=None),
        case(BACKBONE, "inputs: [{shape: [-1, 4]}]", task="raw"),
        case(MAP, task="raw", mode="crop"),
        case(MAP, "labels: [a, b]", task="segmentation", mode="squash"),
        case(MAP, "labels: [a, b, c]", task="raw"),
        case(QUERIES, "labels: [a, b]", task="raw"),
        case(DETR, task="detection", served=["logits", "pred_boxes"]),
        case(DETR, "labels: [c, d]", task="detection", labels=("c", "d")),
        # Callers of outputs that the user lists keep them, and a stored task stays.
        case(BACKBONE, "outputs: [{name: pooler_output, shape: [-1, 4]}]", task="raw"),
        case(CLASSIFIER, "outputs: [{shape: [-1, 2]}]", task="classification"),
        case(replace(BACKBONE, task="raw"), task="raw"),
        case(replace(LOGITS, task="raw"), "labels: [a, b]", task="classification"),
        # The flags win over a later section, that over an earlier one, and that over the model.
        case(BACKBONE, flags={"task": "raw"}, served=["last_hidden_state", "pooler_output"]),
        case(CLASSIFIER, "task: raw", task="raw"),
        case(CLASSIFIER, "task: raw", "task: classification", task="classification"),
        case(CLASSIFIER, "task: classification", flags={"task": "raw"}, task="raw"),
        case(CLASSIFIER, "labels: [c, d]", "labels: [e, f]", labels=("e", "f")),
        case(QUERIES, "box_layout: detr", task="detection", mode="squash"),
        # Scores: the user, then the model, then the output that is served, then a softmax.
        case(CHANCES, scores="softmax"),
        case(ONE_CLASS, "task: segmentation", scores="none", served=["out"]),
        case(
            CHANCES,
            "outputs: [{name: chances, shape: [-1, 2]}, {name: logits, shape: [-1, 2]}]",
            scores="none",
        ),
        case(
            replace(CHANCES, scores="sigmoid"),
            "outputs: [{name: chances, shape: [-1, 2]}]",
            scores="sigmoid",
        ),
        case(replace(LOGITS, scores="sigmoid"), "scores: none", scores="none"),
        case(LOGITS, "scores: none", flags={"scores": "sigmoid"}, scores="sigmoid"),
        # A recipe's field changes that field alone.
        case(LOGITS, recipe=Recipe()),
        case(DETR, "recipe: {mean: 0.5}", recipe=FIT.updated({"mean": 0.5})),
        case(DETR, "recipe: {mean: 0.5}\ntask: raw", recipe=FIT.updated({"mean": 0.5})),
        case(LOGITS, "recipe: {mean: 0.5}", "recipe: {size: 8}", recipe=Recipe(mean=0.5, size=8)),
        case(OWN_LEVELS, "task: segmentation", recipe=Recipe(mode="squash", mean=0, std=1)),
        case(giving(table=[6, 99]), "box_layout: yolov8", mode="pad"),
        case(TWO_INPUTS, "recipe: {mode: squash}", recipe=Recipe(mode="squash", size=640)),
        case(NO_RECIPE, "recipe: {}", recipe=Recipe()),
        case(NO_RECIPE, "inputs: [{shape: [-1, 3, 8, 8]}]", recipe=None),
    ],
)
def test_what_is_decided(facts, configs, flags, expected):
    info = resolved(facts, *configs, **flags)
    derived = {
        "served": [spec.name for spec in info.outputs],
        "mode": info.recipe and info.recipe.mode,
    }
    assert {key: (vars(info) | derived)[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("facts", "config", "message"),
    [
        (LOGITS, "labels: [a, b, c]", "3 labels, but the model scores 2 classes"),
        (LOGITS, "labels: [a, b, c]\ntask: raw", "3 labels, but the model scores 2 classes"),
        (DETR, "labels: [a]", "1 labels, but the model has 2 classes"),
        (MAP, "task: classification", "not a row of classes"),
        (MAP, "task: embedding", r"an embedding is \[N, D\]"),
        (LOGITS, "task: segmentation", r"a segmenter gives \[N, C, H, W\]"),
        (LOGITS, "task: detection", "no box_layout fits"),
        (QUERIES, "labels: [a, b, c]\ntask: detection", "detr if it is.*detr_sigmoid if it is"),
        (CLASSIFIER, "task: embedding", "scores of classes, which are no embedding"),
        (replace(LOGITS, has_classifier_head=True), "task: embedding", "no embedding"),
        (replace(CLASSIFIER, has_built_in_labels=True), "labels: [c, d]", "encoded in it"),
        (NO_RECIPE, "", "no recipe matches.*--recipe"),
    ],
)
def test_what_is_refused(facts, config, message):
    with pytest.raises(StartupError, match=message):
        resolved(facts, config)


def test_no_note_for_the_log_decides_anything():
    notes = dict.fromkeys(("task", "head", "texts", "detector", "recipe"), "--task")
    assert resolved(LOGITS.noting(**notes), "task: embedding") == resolved(
        LOGITS, "task: embedding"
    )
