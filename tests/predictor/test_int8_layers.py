"""Every kind of layer gives in INT8 what it gives in FP32, to within rounding."""

import numpy as np
import pytest
from openvino import Model
from openvino import opset13 as ops

from pixrelay_predictor.engines.openvino_engine import OpenVinoEngine
from pixrelay_predictor.openvino import int8, layers
from pixrelay_predictor.openvino.tuning import has_vnni

CHANNELS = 16


def weights(*shape, dtype=np.float32):
    return ops.constant(np.random.default_rng(shape).normal(size=shape).astype(dtype))


def convolved(x, side=3, kind=ops.convolution, shape=(CHANNELS, CHANNELS)):
    pads = [side // 2] * 2
    return kind(x, weights(*shape, side, side), [1, 1], pads, pads, [1, 1])


def residual(x):
    x = ops.max_pool(ops.relu(x), [2, 2], [1, 1], [0, 0], [0, 0], [2, 2]).output(0)
    return ops.add(ops.multiply(convolved(x), np.float32(0.1)), x)


def tokens(x):
    return ops.transpose(ops.reshape(x, [1, CHANNELS, -1], False), [0, 2, 1])


def two_readers(x):
    x = tokens(x)
    return ops.concat([ops.matmul(x, weights(n, CHANNELS), False, True) for n in (8, 24)], -1)


KINDS = {
    "padded, signed": convolved,
    "padded, unsigned": lambda x: convolved(ops.relu(x)),
    "pointwise": lambda x: convolved(x, 1),
    "depthwise": lambda x: convolved(x, 3, ops.group_convolution, (CHANNELS, 1, 1)),
    "grouped": lambda x: convolved(x, 1, ops.group_convolution, (2, 4, 8)),
    "pooled, with a shortcut": residual,
    "dense": lambda x: ops.matmul(tokens(x), weights(CHANNELS, 8), False, False),
    "dense, two of one input": two_readers,
    "dense, turned": lambda x: ops.matmul(
        ops.reshape(x, [1, CHANNELS, -1], False), weights(8, CHANNELS), True, True
    ),
    "dense, FP16": lambda x: ops.matmul(
        tokens(x), ops.convert(weights(8, CHANNELS, dtype=np.float16), np.float32), False, True
    ),
}


def run(graph, images):
    names = [*map(str, range(len(graph.outputs)))]
    engine = OpenVinoEngine(graph, names, "FP32", None, is_lean=True)
    return [engine.run({"x": image}, alone=False) for image in images]


def relative_error(step, scales):
    x = ops.parameter([1, CHANNELS, 8, 8], np.float32)
    original = Model([step(x)], [x])
    images = (
        np.random.default_rng(0).normal(0.5, 1, (40, 1, CHANNELS, 8, 8)) * scales[:, None, None]
    )
    images = images.astype(np.float32)
    graph = layers.with_plain_weights(original)
    (group,) = groups = layers.layers_by_input(graph)
    (seen,) = layers.gathered(groups, run(layers.statistics_graph(graph, groups), images[:32]))
    node = layers.nodes_of(graph)[group[0].name]
    rounded = int8.with_int8(graph, [int8.rounded(node, group, seen, 127 if has_vnni() else 63)])
    got, exact = (
        np.array([o["0"] for o in run(each, images[32:])]) for each in (rounded, original)
    )
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_keeps_its_outputs_on_other_inputs(kind):
    assert 1e-4 < relative_error(KINDS[kind], np.linspace(0.5, 2, CHANNELS)) < 0.03


def test_a_shortcut_does_not_read_channels_that_were_scaled_for_a_convolution():
    def block(x):
        x = ops.maximum(x, np.float32(-1e-4))  # as after SiLU, it is all but unsigned
        return ops.multiply(convolved(x, 1), np.float32(0.01)) + x

    assert relative_error(block, np.geomspace(1, 30, CHANNELS)) < 0.03


def test_one_wide_channel_does_not_coarsen_the_others():
    scales = np.ones(CHANNELS)
    scales[0] = 100
    dense = (np.random.default_rng(0).normal(size=(8, CHANNELS)) / scales).astype(np.float32)
    assert relative_error(lambda x: ops.matmul(tokens(x), dense, False, True), scales) < 0.04
