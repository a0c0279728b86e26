"""The digits, audio and tabular examples. One predictor serves all three models."""

import io

import pytest
from PIL import Image
from sklearn.datasets import load_digits

from examples.audio.tone import tone
from examples.digits.train import TRAINING_ROWS, train
from tests.support.requests import b64, ok, v1_base64
from tests.support.services import ROOT, running, transformer_for

pytestmark = pytest.mark.warm_starts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("digits"))
    return folder


@pytest.fixture(scope="module")
def predictor(folder):
    contract = (ROOT / "examples/tabular/config.yaml").read_text().removeprefix("version: 1")
    (folder / "config.yaml").write_text("models:\n  iris:" + contract.replace("\n", "\n    "))
    models = (
        folder / "digits.pt2",
        "pitch=examples/audio/model.py:Pitch",
        "iris=examples/tabular/model.py:Iris",
    )
    flags = [f"--model={model}" for model in models]
    with running("predictor", *flags, "--config", folder / "config.yaml") as predictor:
        yield predictor


def as_png(digit):
    Image.fromarray((digit * 255 / 16).astype("uint8")).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("model", ["digits", "iris"])
def test_it_runs_on_openvino(predictor, model):
    assert ok(predictor.http.get(f"/v2/models/{model}"))["platform"] == "openvino"


def test_digits(predictor, folder):
    data = load_digits()
    images, targets = data.images[TRAINING_ROWS:][:200], data.target[TRAINING_ROWS:][:200]
    with transformer_for(predictor, "v2", "--preprocess", "examples/digits/preprocess.py") as front:
        seven = (folder / "seven.png").read_bytes()
        assert ok(front.http.post("/serve/digits", content=seven)) == {"digit": 7}
        answers = v1_base64(front, "digits", map(as_png, images))
        assert (targets == [answer["digit"] for answer in answers]).mean() > 0.85
        assert front.http.post("/serve/digits", content=b"no image").status_code == 422


def test_audio(predictor):
    hook = "--preprocess", "examples/audio/preprocess.py"
    with transformer_for(predictor, "grpc-v2", *hook) as front:
        assert ok(front.http.get("/v2/models/pitch"))["platform"] == "torch"  # for its FFT
        assert ok(front.http.post("/serve/pitch", content=tone(440))) == {"hertz": 440}
        clips = [{"data": b64(tone(1000, rate=8000))}, {"b64": b64(tone(262, rate=44100))}]
        reply = ok(front.http.post("/v1/models/pitch:predict", json={"instances": clips}))
        assert reply["predictions"] == [{"hertz": 1000}, {"hertz": 262}]


def test_tabular(predictor):
    with transformer_for(predictor, "v1") as front:
        assert ok(front.http.post("/serve/iris", content="[[5,4,3,2]]")) == [1]
        flowers = [[5.1, 3.5, 1.4, 0.2], [6.3, 3.3, 6.0, 2.5]]
        assert ok(front.http.post("/serve/iris", json=flowers)) == [0, 2]
        for body, message in {
            "[[5,4,3]]": "expected FP32 [-1, 4], got FP32 [1, 3]",
            '[["long",4,3,2]]': "expected numbers, got 'long'",
            "[[true,false,true,true]]": "expected FP32, got true or false",
        }.items():
            reply = front.http.post("/serve/iris", content=body)
            assert reply.status_code == 400
            assert message in reply.json()["error"]
