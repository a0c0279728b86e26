"""Exported programs and TorchScript, as people really save them."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from pixrelay.errors import StartupError
from tests.predictor.fresh_process import load_afresh
from tests.predictor.small_models import (
    Function,
    convnet,
    exported,
    here,
    load,
    run,
    scripted,
    traced,
)

both_ways = pytest.mark.parametrize("save", [exported, traced])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(3, 1, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = x.flatten(2)[..., :8].transpose(1, 2)
        return self.attention(x, x, x, need_weights=False)[0].transpose(1, 2)[..., None]


LAYERS = {
    "batch norm": lambda: nn.BatchNorm2d(3),
    "dropout": lambda: nn.Dropout(0.01),
    "dropout of channels": lambda: nn.Dropout2d(),
    "dropout in attention": Attention,
    "dropout of paths": lambda: timm.layers.DropPath(0.1),
}


def around(layer):
    return nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


@both_ways
@pytest.mark.parametrize("layer", LAYERS)
def test_training_mode_is_refused_and_evaluation_mode_served(tmp_path, save, layer):
    module = around(LAYERS[layer]())
    with pytest.raises(StartupError, match=rf"training mode, so its {layer[:7]}.*eval\(\)"):
        load(save(tmp_path, module), engine="torch")
    model = load(save(tmp_path, module.eval()), engine="torch", recipe="imagenet")
    images = torch.randn(2, *model.info.recipe.shape)
    expected = module(images).detach()
    np.testing.assert_allclose(run(model, images.numpy())["output-0"], expected, atol=1e-6)


@both_ways
def test_training_mode_is_harmless_without_such_layers(tmp_path, save):
    layers = nn.Sequential(nn.Dropout(0), nn.InstanceNorm2d(3), nn.GroupNorm(1, 3))
    assert load(save(tmp_path, around(layers)), engine="torch").info.platform == "torch"


def test_a_scripted_module_is_put_in_evaluation_mode(tmp_path):
    module = around(nn.Sequential(nn.BatchNorm2d(3), nn.Dropout()))
    scripted(module).save(tmp_path / "model.pt")
    images = torch.randn(1, 3, 224, 224)
    got = run(load(tmp_path / "model.pt", engine="torch"), images.numpy())["output-0"]
    np.testing.assert_allclose(got, module.eval()(images).detach(), atol=1e-6)


def test_code_that_always_drops_gets_a_warning(caplog):
    load(here("always_drops"), engine="torch")
    assert "its dropout acts as in training" in caplog.text


class Suppresses(nn.Module):
    def forward(self, x):
        boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]])
        return torchvision.ops.nms(boxes, x[0, :, 0, 0].cumsum(0), 0.5)


def test_torchscript_may_call_torchvisions_operators(tmp_path):
    loaded = load_afresh(traced(tmp_path, Suppresses()), tmp_path)
    assert loaded.get("output") == Suppresses()(torch.ones(1, 3, 1, 1)).tolist()


def test_a_program_that_casts_runs_in_bf16(tmp_path):
    module = Function(lambda x: module.net(x).float())
    module.net = convnet()
    model = load(exported(tmp_path, module), engine="torch", precision="BF16")
    images = torch.randn(2, 3, 32, 32)
    expected = module(images).detach()
    np.testing.assert_allclose(run(model, images.numpy())["output-0"], expected, atol=0.05)
