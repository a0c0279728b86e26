import numpy as np
import pytest

from pixrelay.fronts.outputs import triton_classes
from pixrelay.tasks.classification import top_classes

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
