"""`--wire-dtype UINT8` changes what crosses the hop, and no answer."""

import numpy as np
import pytest

from tests.support.colours import PRIMARIES, write_colours
from tests.support.requests import v1_base64
from tests.support.services import HOPS, ROOT, running, transformer_for
from tests.support.theatre import pictures

pytestmark = pytest.mark.warm_starts
UINT8 = "--wire-dtype", "UINT8"
PHOTO = (ROOT / "examples/coffee.jpg").read_bytes()
CODE = "import torch\ndef same(): return torch.nn.Identity()"
MODELS = {
    "usual": "inputs: [{dtype: FP32, shape: [-1, 3, 6, 8]}]",
    "last": "inputs: [{dtype: FP32, shape: [-1, 6, 8, 3]}], recipe: {channels: BGR}",
    "grey": "inputs: [{dtype: FP16, shape: [-1, 1, 6, 8]}]",
    "no_rows": "inputs: [{dtype: FP32, shape: [3, 6, 8]}]",
    "any_size": "inputs: [{dtype: FP32, shape: [-1, 3, -1, -1]}], recipe: {mode: fit, size: 8}",
    "masks": "inputs: [{dtype: FP32, shape: [-1, 3, 6, 8]}], task: segmentation",
}


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    (code := tmp_path_factory.mktemp("pixels") / "model.py").write_text(CODE)
    sections = "".join(f"  {name}: {{{keys}}}\n" for name, keys in MODELS.items())
    (config := code.with_name("config.yaml")).write_text(f"recipe: imagenet\nmodels:\n{sections}")
    models = (f"--model={name}={code}:same" for name in MODELS)
    with running("predictor", "--engine", "torch", "--config", config, *models) as service:
        yield service


@pytest.mark.parametrize("hop", HOPS)
def test_the_model_gets_the_same_tensor_to_the_bit(predictor, hop):
    photos = [PHOTO, *pictures(PRIMARIES.values())] * 2
    with transformer_for(predictor, hop, *UINT8, "--input-name", "other") as front:
        for model in MODELS:
            assert v1_base64(front, model, photos) == v1_base64(predictor, model, photos)
        assert ("UINT8 is ignored" in front.log) == (hop == "v1")


def test_a_quarter_of_the_bytes_cross(tmp_path):
    flags = "--model", write_colours(tmp_path / "m", size=224), "--max-body-bytes", 200_000
    with running("predictor", *flags) as back:
        for more, status in (((), 413), (UINT8, 200)):
            with transformer_for(back, "v2", *more) as front:
                assert front.http.post("/serve/colours", content=PHOTO).status_code == status


def test_the_transformers_own_recipe_is_kept(predictor, tmp_path):
    (config := tmp_path / "config.yaml").write_text("recipe: {scale: 1, mean: 0, std: 1}")
    with transformer_for(predictor, "grpc-v2", *UINT8, "--config", config) as front:
        (tensor,) = v1_base64(front, "usual", pictures([(9, 80, 200)]))
        assert np.array(tensor)[:, 0, 0].tolist() == [9, 80, 200]
        assert "which --config or --recipe overrides" in front.log


@pytest.mark.parametrize(
    ("datatype", "shape"),
    [("FP32", [1, 3, 6, 8]), ("UINT8", [1, 1, 6, 8]), ("UINT8", [1, 3, 2, 2]), ("UINT8", [3])],
)
def test_anything_else_under_that_name_is_refused(predictor, datatype, shape):
    tensor = {"name": "pixrelay.pixels", "datatype": datatype, "shape": shape}
    body = {"inputs": [tensor | {"data": [0] * int(np.prod(shape))}]}
    reply = predictor.http.post("/v2/models/usual/infer", json=body)
    assert (reply.status_code, "expected" in reply.text) == (400, True)
