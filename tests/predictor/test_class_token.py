"""A graph must answer as torch does, and drop only the tokens that nothing reads."""

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn

from pixrelay_predictor.engines.openvino_engine import core
from pixrelay_predictor.formats.hub.transformers_models import Vision
from pixrelay_predictor.openvino.capture import capture
from pixrelay_predictor.openvino.class_token import with_class_token_only
from tests.support.marks import large

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"image_size": 32, "patch_size": 8}
SIDE = 6  # of tokens and of features alike, so that no shape tells the two apart


def layers_on_all_tokens(graph):
    outputs = (op.output(0) for op in graph.get_ops() if op.get_type_name() == "MatMul")
    shapes = (each.get_partial_shape() for each in outputs)
    return sum(len(shape) == 3 and shape[1] != 1 for shape in shapes)


def layers_spared(module, shape):
    example = torch.randn(shape)
    graph = capture(module.eval(), {"x": example.numpy()}, [shape], trace=False)
    before, rewritten = layers_on_all_tokens(graph), with_class_token_only(graph)
    assert layers_on_all_tokens(graph) == before  # what is stored stays as it was
    got = core().compile_model(rewritten, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(example)
    expected = module(example)
    expected = [expected] if isinstance(expected, torch.Tensor) else [*expected.values()]
    for ours, theirs in zip(got.to_tuple(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5, strict=True)
    return before - layers_on_all_tokens(rewritten)


def vit():
    config = transformers.ViTConfig(**SMALL, intermediate_size=64)
    return Vision(transformers.ViTForImageClassification(config), True)


def dinov2(*names):
    return Vision(transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)), False, names)


def timm_vit(pool):
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "global_pool": pool}
    return timm.create_model("vit_tiny_patch16_224", **small)


@pytest.mark.parametrize("rows", [large(1), 3])
@pytest.mark.parametrize(
    ("build", "spared"),
    [
        (vit, 3),
        (lambda: dinov2("pooler_output"), 3),
        (lambda: dinov2("pooler_output", "last_hidden_state"), 0),
        (lambda: timm_vit("token"), 3),
        (lambda: timm_vit("avg"), 0),
    ],
)
def test_the_last_layer_runs_on_one_token_where_no_other_is_read(build, spared, rows):
    torch.manual_seed(0)
    assert layers_spared(build(), [rows, 3, 32, 32]) == spared


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = nn.Linear(SIDE, SIDE), ending
        self.table = nn.Parameter(torch.randn(SIDE, SIDE))

    def forward(self, x):
        return self.ending(self.layer(x), self.table)


@pytest.mark.parametrize(
    ("ending", "spared"),
    [
        (lambda x, table: (x + table)[:, 0], 1),
        (lambda x, table: (x * table[0] - table[:, :1])[:, 0], 1),
        (lambda x, table: (x @ table)[:, 0], 2),
        (lambda x, table: (x * x.sigmoid())[:, 0], 1),
        (lambda x, table: (x - x[:, :1])[:, 0] + x[:, 1], 0),
        (lambda x, table: (x - x.mean(1, keepdim=True))[:, 0], 0),
        (lambda x, table: nn.functional.layer_norm(x, (SIDE, SIDE))[:, 0], 0),
        (lambda x, table: (table @ x)[:, 0], 0),
        (lambda x, table: (x.mT @ table)[:, 0], 0),
        (lambda x, table: x.softmax(1)[:, 0], 0),
        (lambda x, table: x[:, :, 0], 0),
        (lambda x, table: x[:, -1], 0),
        (lambda x, table: x[0], 0),
    ],
)
def test_tokens_are_kept_as_far_as_they_affect_each_other(ending, spared):
    torch.manual_seed(0)
    assert layers_spared(Ending(ending), [SIDE] * 3) == spared
