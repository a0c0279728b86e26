"""ResNet-18 with its real weights: every way in, over every hop, gives one answer."""

import io

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tests.support.requests import png, v1_base64, v1_raw, v1_tensor, v2_binary, v2_grpc, v2_json
from tests.support.services import HOPS, every_front, running

ESPRESSO = 967
V2_WAYS = [v2_json, v2_binary, v2_grpc]


@pytest.fixture(scope="module")
def fronts():
    with running("predictor") as predictor, every_front(predictor) as fronts:
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def resnet(request, fronts):
    return fronts[request.param]


@pytest.fixture(scope="module")
def by_timm(coffee):
    """The photo's tensor and logits, with no code of ours."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tensor = transform(Image.open(io.BytesIO(coffee)))[None]
    with torch.inference_mode():
        return tensor.numpy(), model(tensor).numpy()


@pytest.fixture(scope="module")
def coffee_logits(fronts, coffee):
    return v2_grpc(fronts["predictor"], "resnet18", np.array([coffee], object))


def test_v1_answers_a_photo_with_its_top_classes(resnet, coffee, coffee_logits):
    (answer,) = v1_raw(resnet, "resnet18", coffee)
    scores, indexes = torch.tensor(coffee_logits[0]).softmax(0).topk(5)
    assert (answer[0]["label"], answer[0]["index"]) == ("espresso", ESPRESSO)
    assert [entry["index"] for entry in answer] == indexes.tolist()
    assert [entry["score"] for entry in answer] == pytest.approx(scores.tolist(), abs=1e-5)
    (encoded,) = v1_base64(resnet, "resnet18", [coffee])
    assert encoded == [pytest.approx(entry, abs=1e-5) for entry in answer]


@pytest.mark.parametrize("send", V2_WAYS)
def test_v2_answers_a_photo_with_logits(resnet, send, coffee, coffee_logits):
    logits = send(resnet, "resnet18", np.array([coffee], object))
    assert logits.shape == (1, 1000)
    assert logits.argmax() == ESPRESSO
    np.testing.assert_allclose(logits, coffee_logits, atol=1e-4)


@pytest.mark.parametrize("send", [v1_tensor, *V2_WAYS])
def test_a_tensor_gets_timms_logits(resnet, send, by_timm):
    tensor, logits = by_timm
    np.testing.assert_allclose(send(resnet, "resnet18", tensor), logits, atol=1e-3, rtol=0)


# Sixteen different images, so that no two rows could be swapped unnoticed.
SHADES = [png((15 * n, 255 - 15 * n, 40 * (n % 5))) for n in range(16)]


@pytest.fixture(scope="module")
def one_by_one(tiny_fronts):
    rows = [v2_grpc(tiny_fronts["predictor"], "tiny", np.array([s], object)) for s in SHADES]
    return np.concatenate(rows)


@pytest.mark.parametrize("send", V2_WAYS)
def test_sixteen_images_come_back_in_order(front, send, one_by_one):
    np.testing.assert_allclose(send(front, "tiny", np.array(SHADES, object)), one_by_one, atol=1e-3)


def test_sixteen_images_come_back_in_order_by_v1(front, one_by_one):
    answers = v1_base64(front, "tiny", SHADES, "?top_k=1")
    scores, indexes = torch.tensor(one_by_one).softmax(1).max(1)
    assert [top["index"] for (top,) in answers] == indexes.tolist()
    assert [top["score"] for (top,) in answers] == pytest.approx(scores.tolist(), abs=1e-4)


def test_sixteen_tensors_pass_grpcs_default_message_size(front):
    batch = np.linspace(-2, 2, 16, dtype=np.float32)[:, None, None, None] * np.ones(
        (3, 224, 224), np.float32
    )
    singly = np.concatenate([v2_grpc(front, "tiny", row[None]) for row in batch])
    np.testing.assert_allclose(v2_grpc(front, "tiny", batch), singly, atol=1e-3)
