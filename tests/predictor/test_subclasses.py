"""Folders that were saved from a trainer's own subclass of a transformers model."""

import numpy as np
import pytest
import torch
import transformers

from pixrelay.errors import StartupError
from tests.predictor.small_models import load, run


class Weighted(transformers.ResNetForImageClassification):
    """As people write to change the loss."""


class Embedder(transformers.ResNetModel):
    pass


def saved(folder, builder, **layers):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    model = builder(transformers.ResNetConfig(**sizes, id2label=dict(enumerate("abc"))))
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)
    return model.eval()


def test_a_classifier_keeps_its_head(tmp_path):
    images = torch.randn(1, 3, 224, 224)
    expected = saved(tmp_path, Weighted)(images).logits.detach()
    model = load(tmp_path, engine="torch")
    assert model.info.labels == ("a", "b", "c")
    np.testing.assert_allclose(run(model, images.numpy())["output-0"], expected, atol=1e-5)


def test_an_embedder_gets_no_head(tmp_path):
    saved(tmp_path, Embedder)
    assert load(tmp_path, engine="torch").info.outputs[-1].name == "pooler_output"


@pytest.mark.parametrize("builder", [Weighted, Embedder])
def test_a_layer_of_its_own_is_not_dropped(tmp_path, builder):
    saved(tmp_path, builder, age=torch.nn.Linear(4, 1))
    with pytest.raises(StartupError, match=r"would leave out age\.bias.*FILE\.py"):
        load(tmp_path, engine="torch")
