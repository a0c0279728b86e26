"""Archives from the real archiver, with the built-in classifier and with handlers of their own."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import AlexNet_Weights

from examples.torchserve.build import HUES, archive, build
from examples.torchserve.model import Colours
from pixrelay_predictor.pytorch.jit import restore_jit
from tests.support.requests import b64, ok, png, v1_base64, v2_grpc
from tests.support.services import HOPS, every_front, running

pytestmark = pytest.mark.warm_starts
# Its model.py has a namesake in colours.mar.
OTHER_MODEL = """
import torch

class Doubler(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)
"""
TENSOR_HANDLER = """
import torch
from ts.torch_handler.base_handler import BaseHandler

class Handler(BaseHandler):
    def initialize(self, context):
        super().initialize(context)
        torch.set_grad_enabled(False)

    def handle(self, data, context):
        return [torch.from_numpy(self.model(torch.tensor(row["body"])).numpy()) for row in data]
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("store"))
    model = Colours()
    model.load_state_dict(torch.load(folder / "colours.pth"))
    restore_jit().trace(model, torch.zeros(1, 3, 8, 8)).save(script := folder / "colours.pt")
    archive(folder, "scripted", "--handler=image_classifier", f"--serialized-file={script}")
    (folder / "model.py").write_text(OTHER_MODEL)
    (folder / "handler.py").write_text(TENSOR_HANDLER)
    torch.save({"weight": torch.tensor([[2.0]])}, folder / "two.pth")
    files = {"handler": "handler.py", "model-file": "model.py", "serialized-file": "two.pth"}
    archive(folder, "doubler", *(f"--{flag}={folder / file}" for flag, file in files.items()))
    return folder


@pytest.fixture(scope="module")
def fronts(store):
    models = [f"--model={path}" for path in sorted(store.glob("*.mar"))]
    with running("predictor", *models) as predictor, every_front(predictor) as fronts:
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, fronts):
    return fronts[request.param]


def test_the_built_in_classifier(front, coffee):
    tensor = AlexNet_Weights.DEFAULT.transforms()(Image.open(io.BytesIO(coffee)))
    scores = (torch.tensor([*HUES.values()]).float() @ tensor.mean((1, 2))).softmax(0).topk(5)
    by_index = dict(zip(scores.indices.tolist(), scores.values.tolist(), strict=True))
    expected = pytest.approx({[*HUES][index]: score for index, score in by_index.items()}, rel=1e-4)

    assert ok(front.http.put("/predictions/colours", content=coffee)) == expected
    assert ok(front.http.post("/predictions/colours/1.0", files={"data": coffee})) == expected
    assert v1_base64(front, "colours", [coffee]) == [expected]
    instances = [{"data": b64(coffee)}, {"data": tensor.tolist()}]
    reply = front.http.post("/v1/models/colours:predict", json={"instances": instances})
    assert ok(reply)["predictions"] == [expected] * 2
    for array in (np.array([coffee], object), tensor[None].numpy()):
        assert json.loads(v2_grpc(front, "colours", array)[0]) == expected
    scripted = ok(front.http.put("/predictions/scripted", content=coffee))
    assert {int(index): score for index, score in scripted.items()} == pytest.approx(by_index, 1e-4)
    assert front.http.put("/predictions/colours", content=b"no image").status_code == 400


def test_the_custom_handler(front):
    image = png("blue", (200, 100))
    reply = front.http.post("/predictions/thumbnail", files={"data": image}, data={"side": 32})
    assert reply.headers["content-type"] == "image/png"
    assert reply.headers["x-original-size"] == "200x100"
    assert Image.open(io.BytesIO(reply.content)).size == (32, 16)
    by_default = front.http.put("/predictions/thumbnail", content=image).content
    assert Image.open(io.BytesIO(by_default)).size == (64, 32)
    assert v1_base64(front, "thumbnail", [image]) == [{"b64": b64(by_default)}]
    assert front.http.put("/predictions/thumbnail?side=0", content=image).status_code == 422


def test_a_tensor_is_saved_for_torchserves_clients_and_json_for_others(front):
    saved = front.http.post("/predictions/doubler", json=[1.5]).content
    assert torch.load(io.BytesIO(saved)).tolist() == [3]
    assert ok(front.http.post("/serve/doubler", json=[1.5])) == [3]
