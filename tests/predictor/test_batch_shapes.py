"""Whichever way the timing goes, each row keeps its own answer."""

import numpy as np
import pytest
import torch
from openvino import Model
from openvino import opset13 as ops

from pixrelay import TensorSpec
from pixrelay.model.facts import Facts, Observed
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.batch_shapes import checked_batches
from pixrelay_predictor.openvino.conversion import Conversion
from tests.predictor import small_models
from tests.support.services import run

pytestmark = pytest.mark.warm_starts


def batches_of(conversion):
    row_by_row = conversion.for_any_rows(conversion.engine())
    return checked_batches(conversion, "FP32", row_by_row, conversion.sample())


def test_a_graph_for_one_row_answers_any_number_as_torch_does(tmp_path):
    run("optimize", "--model", small_models.here("convnet"), "--output", tmp_path)
    conversion = folder.read(tmp_path).conversion
    assert conversion.fixed_rows == 1
    engine, random = batches_of(conversion), np.random.default_rng(0)
    for rows in range(1, 10):
        images = random.normal(np.arange(rows)[:, None, None, None], 1, (rows, 3, 224, 224))
        expected = small_models.convnet()(tensor := torch.tensor(images).float()).detach()
        (got,) = engine.run({"input-0": tensor.numpy()}, alone=False).values()
        np.testing.assert_allclose(got, expected, atol=1e-4)


def leak(x):
    """Less than INT8 rounds by."""
    return x + ops.multiply(ops.reduce_mean(x, [0], True), np.float32([0.005]))


@pytest.mark.parametrize("quantization", [None, "INT8"])
@pytest.mark.parametrize(
    ("step", "takes_batches"),
    [
        (ops.relu, True),
        (lambda x: ops.reshape(x, [1, 8], False), False),
        (lambda x: ops.reshape(x, [1, -1], False), False),
        (lambda x: ops.reduce_max(x, [0], True) + x, False),
        (leak, False),
    ],
)
def test_a_graph_with_its_one_row_built_in_stays_row_by_row(step, takes_batches, quantization):
    x, specs = ops.parameter([1, 8], np.float32), (TensorSpec("FP32", [-1, 8], name="x"),)
    facts = Facts(observed=Observed(specs, batches=True))
    conversion = Conversion(Model([step(x)], [x]), facts, specs, ((1, 8),), quantization)
    assert bool(batches_of(conversion)) == takes_batches
