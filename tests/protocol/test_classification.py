import numpy as np
import pytest

from pixrelay.errors import BadInputError
from pixrelay.fronts.outputs import triton_classes
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks.classification import Classification, top_classes

K = pytest.mark.parametrize("k", [1, 5, 10, 11, 40, 99])


@K
def test_classes_come_highest_first_and_ties_in_index_order(k):
    logits = np.random.default_rng(k).integers(-3, 3, (8, 40)).astype(np.float64)
    logits[0, 2:] = -np.inf
    before = logits.copy()
    expected = np.argsort(-logits, kind="stable")[:, :k].tolist()
    assert [[top["index"] for top in top_classes(row, None, k)] for row in logits] == expected
    strings = triton_classes(logits, None, k)
    assert [[int(text.split(b":")[1]) for text in row] for row in strings] == expected
    np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 5),
        ({"threshold": "0.5"}, 7),
        ({"threshold": "0.5", "top_k": "2"}, 2),
        ({"threshold": "1"}, 0),
    ],
)
def test_a_threshold_gives_every_class_above_it(options, count):
    logits = np.array([[0, *[4] * 7, -1, -2]], np.float32)  # the first scores exactly 0.5
    reply = Reply(ModelInfo("m", scores="sigmoid"), {"logits": logits})
    (classes,) = Classification(options).answers(reply)
    assert [each["index"] for each in classes] == [*range(1, 1 + count)]


def test_a_request_may_choose_what_makes_the_scores():
    reply = Reply(ModelInfo("m", scores="softmax"), {"logits": np.array([[-3.0, 0.0]])})
    for function, scores in (("none", [0, -3]), ("sigmoid", [0.5, 0.04743])):
        (classes,) = Classification({"function_to_apply": function}).answers(reply)
        assert [each["score"] for each in classes] == pytest.approx(scores, abs=1e-5)
    with pytest.raises(BadInputError, match="one of softmax, sigmoid, none"):
        Classification({"function_to_apply": "tanh"})
