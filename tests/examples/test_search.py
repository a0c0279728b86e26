"""Texts and candidate labels on both services and every hop, and the example that uses them."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pixrelay
from pixrelay.settings import ModelSettings
from pixrelay_predictor.optimize import optimize
from tests.search_recall import SIGLIP, class_name, search, served
from tests.support.requests import b64, ok
from tests.support.services import HOPS, ROOT, every_front, running, transformer_for
from tests.support.tasks import towers_folder
from tests.support.towers import TEXTS, Reference, shared_reference

pytestmark = pytest.mark.warm_starts
V1 = "/v1/models/m:predict"
LABELS = ["tea, with milk", "красная обувь", '"a" & b=c', '["x"]', "赤い靴"]
FRONTS = ["predictor", *HOPS]
# Far more than a request's headers may hold.
MANY_LABELS = [f"красная обувь, {number} {'.' * 200}" for number in range(300)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return towers_folder(tmp_path_factory)


@pytest.fixture(scope="module")
def library(original):
    return shared_reference(original)


@pytest.fixture(scope="module")
def fronts(original, tmp_path_factory):
    """`m` is an optimized folder, and `hooked` has a hook too. Neither can import torch."""
    folder = tmp_path_factory.mktemp("served")
    optimize(ModelSettings(model=(str(original),)), folder / "m", None, 0)
    for name in ("torch", "transformers"):
        (folder / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    (folder / "hook.py").write_text("class Preprocess:\n def preprocess(self, b, *_): return b")
    (config := folder / "config.yaml").write_text("models: {hooked: {preprocess: hook.py}}")
    models = (f"--model={name}={folder / 'm'}" for name in ("m", "hooked"))
    env = {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    with (
        running("predictor", *models, "--config", config, env=env) as back,
        every_front(back) as each,
    ):
        yield each


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """They have the model's size, so that no pixel differs from its library's."""
    folder, coffee = tmp_path_factory.mktemp("photos"), Image.open(ROOT / "examples/coffee.jpg")
    pictures = [coffee, *(Image.new("RGB", (9, 9), c) for c in ("red", "green", "blue", "white"))]
    for number, picture in enumerate(pictures):
        picture.resize((224, 224)).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def scores_in(answer):
    return {each["label"]: each["score"] for each in answer}


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("name", FRONTS)
def test_texts_beside_photos(fronts, library, photos, name):
    http, instances = fronts[name].http, [{"text": text} for text in TEXTS]
    instances.insert(1, {"b64": b64(photos[0].read_bytes())})
    expected = np.insert(library.texts(TEXTS), 1, library.photos(photos[:1]), axis=0)
    vectors = ok(http.post(V1, json={"instances": instances}))["predictions"]
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    whole = np.array(ok(http.post("/serve/m?normalize=false", json=instances[0])))
    assert np.linalg.norm(whole) != pytest.approx(1, 0.01)
    np.testing.assert_allclose(whole / np.linalg.norm(whole), expected[0], atol=1e-4)
    refused = http.post(V1, json={"instances": [*instances[:2], {"text": "a dog " * 40}]})
    assert refused.status_code == 400
    assert refused.json()["error"].startswith("instances[2]: the text is too long")
    assert "limit is 64 tokens" in refused.text


@pytest.mark.parametrize("model", ["m", "hooked"])
@pytest.mark.parametrize("name", FRONTS)
def test_labels_in_a_query_or_a_body(fronts, library, photos, name, model):
    http, url, file = fronts[name].http, f"/v1/models/{model}:predict", photos[0].read_bytes()
    theirs = library.scores(photos[0], LABELS)
    for labels in (LABELS, LABELS[3:4]):
        (answer,) = ok(http.post(url, params={"candidate_labels": labels}, content=file))[
            "predictions"
        ]
        assert scores_in(answer) == pytest.approx({k: theirs[k] for k in labels}, rel=1e-3)
    body = {"instances": [{"b64": b64(file)}], "parameters": {"candidate_labels": MANY_LABELS}}
    (answer,) = ok(http.post(url, json=body))["predictions"]
    assert sorted((each["index"], each["label"]) for each in answer) == [*enumerate(MANY_LABELS)]


@pytest.mark.parametrize("model", ["m", "hooked"])
@pytest.mark.parametrize("protocol", HOPS)
def test_the_client(fronts, library, photos, protocol, model):
    front = fronts[protocol]
    url = front.grpc_host if protocol == "grpc-v2" else front.url
    with pixrelay.Client(url, model, protocol=protocol) as client:
        expected = library.texts(TEXTS[:8])
        np.testing.assert_allclose(client.embed_text(TEXTS[0]), expected[0], atol=1e-4)
        many = client.embed_text(iter(TEXTS[:8] * 9))
        np.testing.assert_allclose(many, np.tile(expected, (9, 1)), atol=1e-4)
        assert client.embed_text([]) == []
        with pytest.raises(pixrelay.BadInputError, match=r"instances\[70\]: .*limit is 64"):
            client.embed_text(["a"] * 70 + ["a dog " * 40])
        with pytest.raises(pixrelay.BadInputError, match="expected a string"):
            client.embed_text(["a", 1])
        theirs = library.scores(photos[0], LABELS)
        ours = client.predict(photos[0], candidate_labels=tuple(LABELS), top_k=2)
        assert scores_in(ours) == pytest.approx(dict([*theirs.items()][:2]), rel=1e-3)
        assert len(client.predict(photos[0], candidate_labels=MANY_LABELS)) == len(MANY_LABELS)
        with pytest.raises(pixrelay.BadInputError, match="a list of strings"):
            client.predict(photos[0], candidate_labels="cat")


def test_a_classifier_refuses_texts_and_labels(front, coffee):
    url = "/v1/models/tiny:predict"
    for refused in (
        front.http.post(url, json={"instances": [{"text": "a red shoe"}]}),
        front.http.post(
            url, json={"instances": [b64(coffee)], "parameters": {"candidate_labels": ["a"]}}
        ),
    ):
        assert (refused.status_code, "no text tower" in refused.text) == (400, True)
    assert front.http.post(f"{url}?treshold=0.9", content=coffee).status_code == 400


def test_the_example(fronts, library, photos, capfd):
    (broken := photos[0].with_name("0 broken.png")).write_bytes(photos[0].read_bytes()[:60])
    (photos[0].parent / "._0.png").write_bytes(b"what macOS leaves beside a copied photo")
    expected = (library.texts(TEXTS[:3]) @ library.photos(photos).T).argmax(1)
    with transformer_for(fronts["predictor"], "v2", "--model-name", "m") as front:
        assert search(front.url, photos[0].parent, TEXTS[:3]) == [photos[i] for i in expected]
    assert f"Skipped {broken}: " in capfd.readouterr().err
    assert len((ROOT / "examples/search/search.py").read_text().splitlines()) < 20


def fifty_photos(scratch):
    """From the folder of WNID_class.JPEG in PIXRELAY_TEST_PHOTOS, or else crops of the example."""
    if folder := os.environ.get("PIXRELAY_TEST_PHOTOS"):
        found = sorted(Path(folder).glob("*.JPEG"))
        return found[:: max(1, len(found) // 50)][:50]
    chance, coffee = random.Random(0), Image.open(ROOT / "examples/coffee.jpg")
    names = ("cup", "coffee", "espresso", "saucer", "spoon")
    for number in range(50):
        margins = [chance.randrange(side // 3) for side in coffee.size * 2]
        box = (*margins[:2], coffee.width - margins[2], coffee.height - margins[3])
        coffee.crop(box).save(scratch / f"{number}_{names[number % 5]}.JPEG", quality=90)
    return sorted(scratch.iterdir())


@pytest.mark.large
def test_the_published_siglip(tmp_path):
    scripts = [
        "一只狗在雪地里",
        "강아지",
        "حذاء أحمر",
        "लाल जूता",
        "ΚΑΦΕΣ",
        "İSTANBUL",
        "👩‍👩‍👧",
        "🐕 on a 🛹",
    ]
    things = ["A Golden Retriever", "NEW YORK at night", "3.5 kg of apples", "crème brûlée"]
    forms = ["{}", "a photo of {}.", "{}?!", "{} 😀", "фото: {}", "“{}”", "{}/b&w", "<{}>"]
    texts = [*TEXTS, *scripts, *(form.format(thing) for thing in things for form in forms)]
    files, library = fifty_photos(tmp_path), Reference(SIGLIP)
    assert len(texts) == len(files) == 50
    labels = [*dict.fromkeys(map(class_name, files))]
    with served(SIGLIP) as service, pixrelay.Client(service.url, timeout=1200) as client:
        assert client.metadata()["platform"] == "openvino"
        cosines = {
            "texts": (client.embed_text(texts) * library.texts(texts)).sum(1).min(),
            "photos": (client.predict(files) * library.photos(files)).sum(1).min(),
        }
        differences = []
        for file in files:  # its own class is the one whose score is not near 0
            asked = [class_name(file), labels[labels.index(class_name(file)) - 1]]
            ours, theirs = (
                scores_in(client.predict(file, candidate_labels=asked)),
                library.scores(file, asked),
            )
            differences.append(max(abs(ours[label] - theirs[label]) for label in asked))
    print(f"least cosines {cosines}; largest differences in score {np.sort(differences)[-5:]}")
    assert min(cosines.values()) > 0.999
    assert max(differences) < 0.01
