"""Each task's measure sees the faults that matter to it, and the intervals hold what they say."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import jaccard_score, r2_score
from sklearn.neighbors import NearestNeighbors

from pixrelay import TensorSpec
from pixrelay.evaluation.figures import share
from pixrelay.model.info import ModelInfo
from pixrelay.tasks import task_of


def agreement(task, first, second, **stated):
    info = ModelInfo("m", task=task, **stated)
    comparison = task_of(info).agreement(info)
    for pair in zip(first, second, strict=True):
        comparison.add(*pair)
    return comparison.figure()


def box(label, score, left=0):
    edges = {"xmin": left, "ymin": 0, "xmax": left + 10, "ymax": 10}
    return {"label": label, "index": 0, "score": score, "box": edges}


def mask(indexes, labels):
    Image.fromarray(indexes.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    largest_first = np.argsort(-np.bincount(indexes.ravel())).tolist()
    classes = [{"label": labels[index], "index": index} for index in largest_first]
    return {"mask": base64.b64encode(file.getvalue()), "classes": classes}


@pytest.mark.parametrize(("right", "of"), [(0, 5), (6, 6), (90, 100), (481, 500)])
def test_the_interval_is_wilsons(right, of):
    figure = share("", [(n < right, 1) for n in range(of)])
    expected = binomtest(right, of).proportion_ci(method="wilson")
    assert (figure.low, figure.high) == pytest.approx(tuple(expected), abs=1e-4)


def test_the_interval_holds_when_a_photos_boxes_fail_together():
    random = np.random.default_rng(0)
    held = 0
    for _ in range(400):
        boxes = random.geometric(0.1, 60)
        figure = share("", [*zip(boxes * (random.random(60) < 0.8), boxes, strict=True)])
        held += figure.low <= 0.8 <= figure.high
    assert held >= 0.93 * 400


@pytest.mark.parametrize(
    ("right", "of", "verdict"), [(6, 6, "undecided"), (50, 50, "above"), (81, 100, "below")]
)
def test_a_small_sample_decides_nothing(right, of, verdict):
    assert share("", [(n < right, 1) for n in range(of)]).against(0.9) == verdict


def test_one_logit_must_fall_on_the_same_side():
    def answers(*scores):
        return [[{"label": None, "index": 0, "score": score}] for score in scores]

    first, second = answers(0.9, 0.6, 0.4, 0.1), answers(0.8, 0.4, 0.45, 0.7)
    assert agreement("classification", first, second, scores="sigmoid").value == 0.5
    one = {"scores": "none", "outputs": (TensorSpec("FP32", [-1, 1]),)}
    assert agreement("classification", answers(20.0, 30.0), answers(50.0, 60.0), **one).value == 0


def test_each_box_needs_a_partner_of_its_own_class_and_place():
    first = [box("cat", 0.9), box("cat", 0.8), box("dog", 0.51), box("owl", 0.9), box("ant", 0.4)]
    second = [box("cat", 0.9, left=2), box("dog", 0.49), box("owl", 0.9, left=5), box("bee", 0.7)]
    for one, other in ((first, second), (second, first)):
        assert agreement("detection", [one, []], [other, []]).value == pytest.approx(2 / 6)


def test_a_box_that_has_faded_from_the_answer_is_lost():
    assert agreement("detection", [[box("cat", 0.9)]], [[box("cat", 0.45)]]).value == 0
    assert agreement("detection", [[box("cat", 0.9)]], [[box("cat", 0.55)]]).value == 1


def test_photos_in_which_nothing_is_found_prove_nothing():
    nothing = [mask(np.zeros((4, 4), int), ["background"])] * 200
    for task, answers in (("detection", [[]] * 200), ("segmentation", nothing)):
        figure = agreement(task, answers, answers)
        assert (figure.against(0.1), str(figure)[:7]) == ("undecided", "unknown")


def test_the_background_does_not_hide_a_small_object():
    one, other = np.zeros((2, 100, 100), int)
    one[:4, :4], other[2:6, :4] = 1, 1
    first, renumbered = mask(one, ["sky", "bird"]), mask(1 - other, ["bird", "sky"])
    expected = jaccard_score(one.ravel(), other.ravel())
    assert agreement("segmentation", [first], [renumbered]).value == pytest.approx(expected)


def test_a_large_class_does_not_hide_a_small_one():
    one, labels = np.zeros((100, 100), int), ["sky", "road", "person"]
    one[60:], one[60:70, :10] = 1, 2
    other = one.clip(0, 1)
    expected = jaccard_score(one.ravel(), other.ravel(), labels=[1, 2], average="macro")
    figure = agreement("segmentation", [mask(one, labels)], [mask(other, labels)])
    assert figure.value == pytest.approx(expected)


def test_copies_of_a_photo_make_no_agreement():
    one, other = np.random.default_rng(0).normal(size=(2, 100, 32)).repeat(2, axis=1)
    one, other = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (one, other))
    assert agreement("embedding", one, other).against(0.2) == "below"


def test_vectors_that_are_alike_may_yet_have_other_neighbours():
    random = np.random.default_rng(0)
    one = 3 + random.normal(size=(600, 32))
    other = one + random.normal(0, 0.3, one.shape)
    one, other = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (one, other))
    nearest = [NearestNeighbors(n_neighbors=1).fit(each).kneighbors()[1] for each in (one, other)]
    assert (one * other).sum(1).min() > 0.98
    assert agreement("embedding", one, other).value == pytest.approx(np.mean(np.equal(*nearest)))
    assert agreement("embedding", one, other).against(0.9) == "below"


def test_raw_outputs_are_held_to_how_much_they_vary():
    random = np.random.default_rng(0)
    one = 100 + random.normal(size=(500, 20))
    other = one + random.normal(0, 0.5, one.shape)
    first, second = ([{"a": row.tolist(), "b": ["text", [1]]} for row in x] for x in (one, other))
    assert agreement("raw", first, second).value == pytest.approx(r2_score(one, other), abs=0.02)
    assert agreement("raw", first, first).value == 1
    assert agreement("raw", first, [row | {"b": "other"} for row in first]).value == 0
