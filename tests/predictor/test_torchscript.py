"""TorchScript, alone and inside Python modules, whether or not torch still offers it."""

import json
import sys

import numpy as np
import pytest
import torch

from pixrelay.errors import StartupError
from tests.predictor import small_models
from tests.predictor.fresh_process import load_afresh
from tests.predictor.small_models import here, load, run, scripted

ROWS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32) * 200


def test_a_file_loads_in_a_new_process(tmp_path):
    scripted(module := small_models.convnet()).save(tmp_path / "model.pt")
    expected = module(torch.ones(1, 3, 224, 224)).detach()
    output = load_afresh(tmp_path / "model.pt", tmp_path)["output"]
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "platform"),
    [("holds_a_script", "openvino"), ("branches_round_a_script", "torch")],
)
def test_a_module_that_holds_a_script(name, platform):
    model, module = load(here(name)), getattr(small_models, name)()
    assert model.info.platform == platform
    expected = module(torch.from_numpy(ROWS)).detach()
    np.testing.assert_allclose(run(model, ROWS)["output-0"], expected, atol=1e-3)


def test_the_processor_beside_it_is_followed(tmp_path):
    scripted(small_models.convnet()).save(tmp_path / "model.pt")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 40, "width": 48}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    recipe = load(tmp_path / "model.pt", engine="torch").info.recipe
    assert (recipe.mode, recipe.size, recipe.std) == ("squash", (40, 48), (0.5,) * 3)


def test_a_torch_without_torchscript_names_one_that_has_it(tmp_path, monkeypatch):
    scripted(small_models.convnet()).save(tmp_path / "model.pt")
    monkeypatch.delattr(torch.jit, "load")
    monkeypatch.setitem(sys.modules, "torch.jit._serialization", None)
    with pytest.raises(StartupError, match=r"needs torch.jit.load, .* install torch 2.16"):
        load(tmp_path / "model.pt", engine="torch")
