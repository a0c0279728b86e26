"""The example's DINOv2 on both services and every hop, in the client and in the CLI."""

import numpy as np
import pytest
import transformers
from PIL import Image

import pixrelay
from tests.support.bulk import write_model
from tests.support.requests import b64, ok
from tests.support.services import HOPS, every_front, run, running, transformer_for

pytestmark = pytest.mark.warm_starts
MODEL = "facebook/dinov2-small"
V1 = "/v1/models/dinov2-small:predict"


@pytest.fixture(scope="module")
def fronts():
    with (
        running("predictor", "--model", MODEL) as predictor,
        every_front(predictor) as each,
    ):
        yield each


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Their files, and transformers' vector for each. The second is turned by its EXIF."""
    folder = tmp_path_factory.mktemp("photos")
    files = [folder / name for name in ("a.jpg", "b.jpg")]
    Image.open("examples/coffee.jpg").save(files[0], quality=95)
    (exif := Image.Exif())[0x0112] = 6
    Image.open("examples/coffee.jpg").save(files[1], quality=95, exif=exif)
    pipeline = transformers.pipeline("image-feature-extraction", MODEL, pool=True)
    return files, np.array([pipeline(str(file))[0] for file in files])


def assert_same(vectors, expected, *, normalized=True):
    lengths = np.linalg.norm(vectors, axis=1), np.linalg.norm(expected, axis=1)
    assert (np.sum(vectors * expected, 1) / lengths[0] / lengths[1]).min() > 0.999
    wanted = pytest.approx(1, 1e-6) if normalized else pytest.approx(lengths[1], 1e-2)
    assert lengths[0] == wanted


@pytest.mark.large
@pytest.mark.parametrize("name", ["predictor", *HOPS])
def test_the_vectors_are_the_librarys(fronts, photos, name):
    (files, expected), http = photos, fronts[name].http
    body = {"instances": [{"b64": b64(file.read_bytes())} for file in files]}
    assert_same(ok(http.post(V1, json=body))["predictions"], expected)
    body["parameters"] = {"normalize": False}
    assert_same(ok(http.post(V1, json=body))["predictions"], expected, normalized=False)
    refused = http.post(f"{V1}?normalize=2", json=body)
    assert (refused.status_code, "true or false" in refused.text) == (400, True)
    outputs = ok(http.get("/v2/models/dinov2-small"))["outputs"]
    assert [output["name"] for output in outputs] == ["pooler_output"]


@pytest.mark.large
@pytest.mark.parametrize("protocol", HOPS)
def test_the_client(fronts, photos, protocol):
    files, expected = photos
    url = fronts["v2"].grpc_host if protocol == "grpc-v2" else fronts["v2"].url
    with pixrelay.Client(url, protocol=protocol) as client:
        assert_same(client.predict(files), expected)
        assert_same(client.predict(files, normalize=False), expected, normalized=False)


@pytest.mark.large
def test_a_folder_becomes_one_file(fronts, photos, tmp_path):
    files, expected = photos
    (notes := files[0].with_name("a.md")).write_text("no photo")
    output = "--output", tmp_path / "vectors.npy"
    done = run("predict", notes.parent, "--url", fronts["grpc-v2"].url, *output)
    assert (done.returncode, f"{notes}: not an image" in done.stderr) == (1, True)
    assert (tmp_path / "vectors.txt").read_text().splitlines() == [*map(str, files)]
    vectors = np.load(tmp_path / "vectors.npy")
    assert vectors.dtype == np.float32
    assert_same(vectors, expected)


def test_a_classifier_writes_no_vectors(tiny_fronts, tmp_path):
    url, output = tiny_fronts["predictor"].url, tmp_path / "vectors.npy"
    done = run("predict", "examples/coffee.jpg", "--url", url, "--output", output)
    assert (done.returncode, "--task embedding" in done.stderr) == (1, True)
    assert not output.exists()


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooked")
    (hook := folder / "hook.py").write_text(
        "class Preprocess:\n def preprocess(self, body, *_): return body"
    )
    model = write_model(folder / "model", 0, "embedding")
    with running("predictor", "--model", f"m={model}", "--preprocess", hook) as predictor:
        yield predictor


@pytest.mark.parametrize("hop", HOPS)
def test_the_option_reaches_a_predictor_with_a_hook(hooked, coffee, hop):
    with transformer_for(hooked, hop) as front:
        unit, whole = (
            np.array(ok(front.http.post(f"/serve/m{query}", content=coffee)))
            for query in ("", "?normalize=false")
        )
    assert np.linalg.norm(whole) != pytest.approx(1, 0.01)
    assert unit == pytest.approx(whole / np.linalg.norm(whole), 1e-5)
