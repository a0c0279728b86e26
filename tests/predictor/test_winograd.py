"""The rewritten graph must answer as torch does, and take only the convolutions that suit it."""

import platform
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
import torch
from torch import nn

from pixrelay import TensorSpec
from pixrelay.model.facts import Facts, Observed
from pixrelay_predictor.engines.openvino_engine import core
from pixrelay_predictor.openvino.capture import capture
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.winograd import with_winograd

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for x86 alone")


class Block(nn.Module):
    """A residual, a gate for each channel and one for each pixel, and a result used twice."""

    def __init__(self, channels):
        super().__init__()
        self.first = nn.Conv2d(channels, channels + 8, 3, padding=1)
        self.second = nn.Conv2d(channels + 8, channels, 3, padding=1)

    def forward(self, x):
        inner = self.first(x).relu()
        y = (self.second(inner) + x).relu()
        return y * y.mean((2, 3), keepdim=True) * y.mean(1, keepdim=True), inner


def converted(module, shape):
    torch.manual_seed(0)
    example = torch.randn(shape)
    return capture(module.eval(), {"x": example.numpy()}, [shape], trace=-1 in shape[1:]), example


def convolutions(graph):
    return sum(node.get_type_name() == "Convolution" for node in graph.get_ops())


@pytest.mark.parametrize(
    "shape", [[1, 64, 28, 28], [1, 64, 29, 35], [3, 64, 18, 13], [1, 128, 14, 14], [2, 128, 9, 11]]
)
def test_outputs_match_torch_up_to_the_edges(shape):
    module = Block(shape[1])
    graph, example = converted(module, shape)
    rewritten = with_winograd(graph)
    assert (convolutions(graph), convolutions(rewritten)) == (2, 0)
    compiled = core().compile_model(rewritten, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for batch in (example * 100, example):  # the second would show padding left from the first
        for got, expected in zip(compiled(batch.numpy()).to_tuple(), module(batch), strict=True):
            expected = expected.detach().numpy()
            np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 64, 3, padding=1, stride=2), [1, 64, 56, 56]),
        (nn.Conv2d(64, 64, 3, padding=1, dilation=2), [1, 64, 56, 56]),
        (nn.Conv2d(64, 64, 3, padding=(1, 0)), [1, 64, 56, 56]),
        (nn.Conv2d(64, 64, (3, 5), padding=1), [1, 64, 56, 56]),
        (nn.Conv2d(128, 128, 3, padding=1, groups=2), [1, 128, 56, 56]),
        (nn.Conv1d(64, 64, 3, padding=1), [1, 64, 784]),
        (nn.Conv2d(3, 64, 3, padding=1), [1, 3, 28, 28]),
        (nn.Conv2d(128, 128, 3, padding=1), [1, 128, 7, 7]),
        (nn.Conv2d(64, 64, 3, padding=1), [1, 64, 224, 224]),
    ],
)
def test_other_convolutions_are_left_alone(layer, shape):
    graph, _ = converted(layer, shape)
    assert with_winograd(graph) is graph


def test_a_graph_of_free_size_is_left_alone():
    graph, _ = converted(Block(64), [1, 64, 28, 28])
    graph.reshape([-1, 64, 28, 28])
    assert with_winograd(graph) is graph


def test_the_added_weights_are_bounded():
    layers = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1) for _ in range(6)))
    graph, _ = converted(layers, [1, 256, 28, 28])
    assert convolutions(with_winograd(graph)) == 2  # each of the others added 7 MB


def test_an_operand_of_free_size_stays_outside():
    image, gate = (ops.parameter(shape, np.float32) for shape in ([1, 64, 28, 28], [1, -1, 1, 1]))
    convolved = ops.convolution(image, np.ones((64, 64, 3, 3), np.float32), *[[1, 1]] * 4)
    assert convolutions(with_winograd(ov.Model([convolved + gate], [image, gate]))) == 0


@pytest.mark.parametrize(
    ("precision", "quantization", "pooled", "left"),
    [
        ("FP32", None, True, 0),
        ("FP32", None, False, 1),
        ("BF16", None, True, 1),
        ("FP32", "INT8", True, 1),
    ],
)
def test_only_fp32_without_maps_is_rewritten(precision, quantization, pooled, left):
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten()) if pooled else ()
    module = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), *head)
    graph, example = converted(module, shape := [1, 64, 28, 28])
    inputs, outputs = ((TensorSpec("FP32", x.shape, name="x"),) for x in (example, module(example)))
    conversion = Conversion(
        graph, Facts(observed=Observed(outputs)), inputs, (shape,), quantization
    )
    conversion = replace(conversion, rewrites=conversion.possible_rewrites())
    assert convolutions(conversion.engine(precision)._graph) == left
    assert convolutions(conversion.graph) == 1  # what is stored stays as it was
