"""The real weights can't be assumed, so AlexNet gets seeded ones, and torchvision is the judge."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import AlexNet_Weights, alexnet

from tests.support.requests import ok, v1_base64, v1_tensor, v2_grpc, v2_json
from tests.support.services import HOPS, every_front, running

pytestmark = pytest.mark.warm_starts


@pytest.fixture(scope="module")
def seeded(tmp_path_factory, coffee):
    torch.manual_seed(0)
    model = alexnet().eval()
    for weight in model.parameters():
        if weight.ndim > 1:  # with the default, every image gives nearly the same logits
            torch.nn.init.kaiming_normal_(weight)
    torch.save(model.state_dict(), weights := tmp_path_factory.mktemp("alexnet") / "alexnet.pth")
    tensor = AlexNet_Weights.DEFAULT.transforms()(Image.open(io.BytesIO(coffee)))[None]
    with torch.no_grad():
        top_five = model(tensor).topk(5).values.numpy()
    yield weights, tensor.numpy(), top_five
    weights.unlink()


@pytest.fixture(scope="module")
def fronts(seeded):
    model = "--model", "alexnet=examples/alexnet/model.py:TopFive", "--weights", seeded[0]
    with running("predictor", *model) as predictor, every_front(predictor) as fronts:
        yield fronts


def test_it_runs_on_openvino(fronts):
    assert ok(fronts["predictor"].http.get("/v2/models/alexnet"))["platform"] == "openvino"


@pytest.mark.parametrize("hop", ["predictor", *HOPS])
def test_the_top_five_logits_are_torchvisions(fronts, hop, seeded, coffee):
    front, (_, tensor, top_five) = fronts[hop], seeded
    for send in (v1_tensor, v2_json, v2_grpc):
        np.testing.assert_allclose(send(front, "alexnet", tensor), top_five, rtol=1e-4)
    # Our resizer rounds a few pixels differently.
    np.testing.assert_allclose(v1_base64(front, "alexnet", [coffee]), top_five, rtol=0.01)
    by_v2 = v2_json(front, "alexnet", np.array([coffee], object))
    np.testing.assert_allclose(by_v2, top_five, rtol=0.01)
