"""Texts and labels through other people's clients. The right values are transformers' own."""

import numpy as np
import openai
import pytest

from tests.interop import test_huggingface_client as hub
from tests.interop.test_openai_client import client, message, vectors_in
from tests.support.calls import metric
from tests.support.requests import b64, ok
from tests.support.services import ROOT
from tests.support.tasks import towers_folder
from tests.support.towers import shared_reference

PHOTO = ROOT / "examples/coffee.jpg"
TEXTS = ["a red shoe", "赤い靴 🙂", "https://127.0.0.1/cat.jpg", "data: a cup, of tea"]
LABELS = ["a shoe", "tea, hot", "a & b", "fox", "dog", "snow", "café"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return shared_reference(towers_folder(tmp_path_factory))


def assert_alike(ours, theirs):
    assert np.shape(ours) == theirs.shape
    assert ((ours * theirs).sum(-1) > 0.999).all()


def test_openais_client_embeds_texts_beside_a_photo(task_front, reference):
    create, uri = (
        client(task_front).embeddings.create,
        f"data:image/jpeg;base64,{b64(PHOTO.read_bytes())}",
    )
    reply = create(model="towers", input=[uri, *TEXTS])
    assert_alike(vectors_in(reply), np.vstack([reference.photos([PHOTO]), reference.texts(TEXTS)]))
    assert reply.usage.prompt_tokens == sum(map(len, reference.tokenizer(TEXTS).input_ids))
    by_message = create(model="towers", input="", extra_body=message({"text": TEXTS[0]}))
    assert_alike(vectors_in(by_message), reference.texts(TEXTS[:1]))
    with pytest.raises(openai.BadRequestError, match=r"input\[2\]: .* the limit is 64 tokens"):
        create(model="towers", input=[uri, "a", "a dog " * 64])


def test_a_request_for_vectors_refuses_labels(task_front):
    photo, query = b64(PHOTO.read_bytes()), {"candidate_labels": LABELS}
    for path, body, cause in (
        (
            "/v1/embeddings",
            {"model": "towers", "input": photo, "modality": "image"},
            "only vectors",
        ),
        ("/models/towers", {"inputs": photo, "dimensions": 32}, "unknown option 'dimensions'"),
    ):
        refused = task_front.http.post(path, params=query, json=body)
        assert (refused.status_code, cause in refused.text) == (400, True)


def test_feature_extraction(task_front, reference):
    extract = hub.client(task_front, "towers").feature_extraction
    assert_alike(extract(TEXTS), reference.texts(TEXTS))
    assert_alike(extract(TEXTS[0], truncate=True), reference.texts(TEXTS)[0])
    assert "the limit is 64 tokens" in hub.refusal(extract, "a dog " * 64, truncate=True)


@pytest.mark.parametrize("options", [{}, {"hypothesis_template": "{} in the snow"}])
def test_zero_shot_classification(task_front, reference, options):
    theirs = pytest.approx(reference.scores(PHOTO, LABELS, **options), abs=0.002)
    classify = hub.client(task_front, "towers").zero_shot_image_classification
    assert {each.label: each.score for each in classify(PHOTO, LABELS, **options)} == theirs
    query = {"candidate_labels": LABELS, **options}
    by_query = ok(task_front.http.post("/serve/towers", params=query, content=PHOTO.read_bytes()))
    assert {each["label"]: each["score"] for each in by_query} == theirs


def test_zero_shot_has_a_top_score_whatever_the_threshold_and_a_vector_has_none(task_front):
    def post(**query):
        path = "/v1/models/towers:predict"
        return ok(task_front.http.post(path, params=query, content=PHOTO.read_bytes()))

    def totals():
        parts = "version_top_score_count", "version_top_score_sum"
        return np.array([metric(task_front, part, model="towers") for part in parts])

    before = totals()
    best = max(each["score"] for each in post(candidate_labels=LABELS)["predictions"][0])
    assert post(candidate_labels=LABELS, threshold=1)["predictions"] == [[]]
    post()
    assert totals() - before == pytest.approx([2, 2 * best], rel=1e-3)
