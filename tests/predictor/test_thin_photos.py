"""Under `mode: fit`, the caller's photo decides the size that the model gets."""

import asyncio
import io

import pytest
from PIL import Image
from torch import nn

from pixrelay.errors import BadInputError, ModelError
from pixrelay.imaging.recipe import Recipe
from pixrelay_predictor.analysis.photos import tensor_of
from pixrelay_predictor.batcher import Batcher
from tests.predictor.small_models import load, new_call


def patches():
    model = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.recipe = Recipe(mode="fit", size=(300, 400))
    return model


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_a_photo_that_is_too_thin_for_the_model_is_the_callers_fault(engine):
    model = load(f"{__file__}:patches", engine=engine)

    def tensor(size):
        Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
        return {model.info.inputs[0].name: tensor_of(file.getvalue(), model.info.recipe)[None]}

    async def ask():
        batcher = Batcher(model.engine, model.info, max_queue_rows=1)
        with pytest.raises(BadInputError, match=r"too thin or too small.*400 x 1 pixels$"):
            await batcher.run(new_call(), tensor((1200, 3)))
        assert (await batcher.run(new_call(), tensor((1000, 100))))["output-0"].shape == (1, 4)
        with pytest.raises(ModelError):  # any other failure is still the model's
            await batcher.run(new_call(), {k: v[:, :2] for k, v in tensor((400, 300)).items()})
        await batcher.close()

    asyncio.run(ask())
