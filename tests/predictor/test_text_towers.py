"""A two-tower model's texts, in the predictor's own process, against transformers."""

import asyncio
import json
import random
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest
from PIL import Image

from pixrelay.errors import BadInputError, LimitError, ModelError, StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Request, Wants
from pixrelay.protocol.texts import text_payload
from pixrelay.serving import label_vectors
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.call import Call
from pixrelay.serving.compose import Composer
from pixrelay.serving.texts import TOKENS
from pixrelay.settings import MIB, ModelSettings, ServerSettings
from pixrelay.tensors import bytes_tensor
from pixrelay_predictor.batcher import Batcher
from pixrelay_predictor.engines.adapters import Adapter
from pixrelay_predictor.loading import opened
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.openvino import folder as conversions
from pixrelay_predictor.openvino.tuning import has_bf16
from tests.predictor.small_models import PHOTO, load
from tests.support.tasks import towers_folder
from tests.support.towers import FAMILIES, TEXTS, shared_reference

LABELS = ["a cup, with tea", "красная обувь", "{} and {0}", "a dog", "a cat", "snow", "a dog"]


class Counted(Adapter):
    """Notes the rows of each batch of texts."""

    def __init__(self, engine):
        super().__init__(engine)
        self.batches = []

    def run(self, inputs, *, alone):
        self.batches += [len(inputs[TOKENS])] if TOKENS in inputs else []
        return self.engine.run(inputs, alone=alone)


@asynccontextmanager
async def serving(model, **settings):
    settings, engine = ServerSettings(**settings), Counted(model.engine)
    batcher, admission = Batcher(engine, model.info, 256), Admission(settings)
    servable = Composer(settings).compose(model.info, batcher, None, model.text_tower)

    async def ask(*items, **options):
        payloads = bytes_tensor(text_payload(i) if isinstance(i, str) else i for i in items)
        options = {k: v if isinstance(v, str) else json.dumps(v) for k, v in options.items()}
        request = Request({"input-0": payloads}, wants=Wants.ANSWERS, options=options)
        return await servable.predict(Call("v1", {}, 60, Ticket(admission)), request)

    ask.batches = engine.batches
    try:
        yield ask
    finally:
        await servable.close()


def answers(model, *items, settings=None, **options):
    async def once():
        async with serving(model, **settings or {}) as ask:
            return await ask(*items, **options)

    return asyncio.run(once())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: towers_folder(tmp_path_factory, name) for name in FAMILIES}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("conversions")


@pytest.fixture(scope="module")
def loaded(folders, cache):
    return lru_cache(lambda family, engine: load(folders[family], engine=engine, cache_dir=cache))


@pytest.fixture(scope="module")
def clip(loaded):
    return loaded("CLIP", "auto")


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize(
    ("family", "engine"),
    [
        *((each, "torch") for each in FAMILIES),
        ("CLIP", "auto"),
        # CLIP has a mask too, and the tests of the search example convert a SigLIP.
        pytest.param("Siglip2", "auto", marks=pytest.mark.large),
    ],
)
def test_texts_and_labels_are_as_in_transformers(folders, loaded, family, engine, tmp_path):
    Image.open(PHOTO).resize((224, 224)).save(photo := tmp_path / "a.png")  # no pixel may differ
    model, library = loaded(family, engine), shared_reference(folders[family])
    assert model.info.platform == {"auto": "openvino"}.get(engine, engine)
    reply, expected = answers(model, *TEXTS), library.texts(TEXTS)
    np.testing.assert_allclose(reply.answers, expected, atol=1e-4)
    assert np.abs(expected[0] - expected[3]).max() > 0.01
    assert reply.tokens == sum(len(library.tokenizer(text).input_ids) for text in TEXTS)
    for options in ({}, {"hypothesis_template": "{} in the snow"}):
        (ours,) = answers(model, photo.read_bytes(), candidate_labels=LABELS, **options).answers
        assert [LABELS[each["index"]] for each in ours] == [each["label"] for each in ours]
        scores = {each["label"]: each["score"] for each in ours}
        assert scores == pytest.approx(library.scores(photo, LABELS, **options), rel=1e-3)


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("family", FAMILIES)
def test_any_text_gets_its_librarys_tokens(folders, loaded, family):
    tokenize = loaded(family, "torch").text_tower.wake()
    theirs, chance = shared_reference(folders[family]).tokenizer, random.Random(0)
    pieces = [*" \t\n\u3000▁.,/<>'ΣİßAé赤🙂\0\u200d", "</s>", "<unk>", "<eos>", "the", "Red "]
    for _ in range(500):
        text = "".join(chance.choices(pieces, k=chance.randrange(8)))
        assert tokenize(text) == theirs(text).input_ids, text


def test_texts_and_photos_keep_their_order(clip, folders):
    photo, library = PHOTO.read_bytes(), shared_reference(folders["CLIP"])
    texts, (vector,) = library.texts(TEXTS[:3:2]), library.photos([PHOTO])
    mixed = answers(clip, photo, TEXTS[0], photo, TEXTS[2]).answers
    np.testing.assert_allclose(mixed, [vector, texts[0], vector, texts[1]], atol=2e-3)
    with pytest.raises(BadInputError, match=r"instances\[1\]: not an image"):
        answers(clip, "a", b"junk", photo)


def test_photos_are_resized_as_its_library_does(clip, folders, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2100, 1400, 3), np.uint8)
    Image.fromarray(noise).save(large := tmp_path / "large.jpg")  # a faster decode would shrink it
    ours = answers(clip, PHOTO.read_bytes(), large.read_bytes()).answers
    np.testing.assert_allclose(
        ours, shared_reference(folders["CLIP"]).photos([PHOTO, large]), atol=2e-4
    )


def test_a_text_fits_or_is_refused(clip):
    assert answers(clip, "a " * 75).tokens == 77
    for text, length in (
        ("a " * 76, "78 tokens"),
        ("a" * 9000, "9000 char"),
        ("a" * 2**20, "bytes"),
    ):
        with pytest.raises(
            BadInputError, match=rf"instances\[2\]: .*{length}.* limit is 77 tokens"
        ):
            answers(clip, "a", PHOTO.read_bytes(), text)
    with pytest.raises(BadInputError, match=r"candidate_labels\[1\].* limit is 77 tokens"):
        answers(clip, PHOTO.read_bytes(), candidate_labels=["a", "b " * 70])
    with pytest.raises(LimitError, match="limit is 2"):
        answers(clip, "a", "b", "c", settings={"max_images": 2})


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        (b'{"text": 3}', {}, "STRING"),
        (b'{"text": "a", "image": "b"}', {}, "STRING"),
        (b'{"text": "a', {}, "not valid JSON"),
        ("a", {"candidate_labels": ["a"]}, "this is a text"),
        (b"", {"candidate_labels": "cat,dog"}, "a list of one or more strings"),
        (b"", {"candidate_labels": []}, "a list of one or more strings"),
        (b"", {"candidate_labels": ["a", 1]}, "a list of one or more strings"),
        (b"", {"candidate_labels": ["a"], "hypothesis_template": "a"}, "one {}"),
    ],
)
def test_bad_input(clip, item, options, message):
    with pytest.raises(BadInputError, match=message):
        answers(clip, item, **options)


def test_callers_share_batches_and_labels(clip, monkeypatch):
    monkeypatch.setattr(label_vectors, "MAX_LABELS", 50)
    photo, labels = PHOTO.read_bytes(), [f"label {n}" for n in range(40)]

    async def calls():
        async with serving(clip) as ask:
            alone = (await ask(*TEXTS)).answers
            ask.batches.clear()
            together = await asyncio.gather(*map(ask, TEXTS * 20))
            np.testing.assert_allclose([r.answers[0] for r in together], alone * 20, atol=1e-5)
            assert max(ask.batches) > 1
            ask.batches.clear()
            await asyncio.gather(*(ask(photo, candidate_labels=labels) for _ in range(3)))
            await ask(photo, candidate_labels=labels[::-1])
            assert sum(ask.batches) == 40
            await ask(photo, candidate_labels=[f"other {n}" for n in range(50)])
            await ask(photo, candidate_labels=labels)
            assert sum(ask.batches) == 130  # the first were evicted

    asyncio.run(calls())


def test_the_tower_wakes_only_for_a_text_and_within_the_memory_limit(folders, cache, clip):
    model = load(folders["CLIP"], cache_dir=cache)
    model.text_tower.memory = 2**40
    limit = {"memory_limit": 2**14 * MIB}
    assert answers(model, PHOTO.read_bytes(), settings=limit).answers
    with pytest.raises(LimitError, match="--memory-limit"):
        answers(model, "a", settings=limit)


def test_the_folder_and_its_identity(folders, cache, clip, tmp_path):
    entry = next(f.parent for f in cache.rglob("pixrelay.json") if "CLIP" in f.read_text())
    folder = shutil.copytree(entry, tmp_path / "folder")
    model, damaged, old = load(folder), load(folder), shutil.copytree(entry, tmp_path / "old")
    manifest = json.loads((old / "pixrelay.json").read_text())
    del manifest["texts"], manifest["text_tower"]
    (old / "pixrelay.json").write_text(json.dumps(manifest))
    without = load(old)
    with pytest.raises(BadInputError, match=r"no text tower.*run pixrelay optimize again"):
        answers(without, "a")
    assert without.info.digest != model.info.digest
    info = model.info
    assert ModelInfo.from_metadata(info.to_metadata()).fingerprint == info.fingerprint
    other = replace(info, text_tower=replace(info.text_tower, tokenizer="another"))
    assert other.fingerprint != info.fingerprint

    kept = load(shutil.copytree(entry, tmp_path / "removed"))
    shutil.rmtree(tmp_path / "removed")
    np.testing.assert_allclose(answers(kept, "a").answers, answers(clip, "a").answers, atol=1e-6)
    (folder / "text.bin").write_bytes(b"other weights")
    with pytest.raises(ModelError, match="overwritten"):
        answers(damaged, "a")
    with pytest.raises(StartupError, match=r"text\.bin does not match"):
        load(folder)


def test_a_rebuild_keeps_the_tower_that_is_awake(folders, cache, clip):
    settings = ModelSettings(model=(str(folders["CLIP"]),), device="cpu", cache_dir=cache)
    lean, source = opened(*model_specs(settings)).compiled(is_lean=True)
    expected = answers(lean, "a red shoe").answers
    full, _ = source.compiled(is_lean=False)
    assert full.text_tower is lean.text_tower
    np.testing.assert_allclose(answers(full, "a red shoe").answers, expected, atol=1e-6)


def test_the_fastest_precision_keeps_the_vectors(clip, tmp_path):
    chosen, verdict = clip.artifact.texts.fastest()
    assert chosen.precision in verdict
    in_bf16 = replace(clip.artifact.conversion, texts=replace(chosen, precision="BF16"))
    conversions.write(in_bf16, "m", tmp_path)
    model = load(tmp_path)
    assert model.artifact.texts.precision == ("BF16" if has_bf16() else "FP32")
    ours, exact = (np.array(answers(each, *TEXTS).answers) for each in (model, clip))
    assert (ours * exact).sum(1).min() > 0.999


def test_sentence_transformers_clip_takes_texts_unless_it_has_a_prompt(folders, clip, tmp_path):
    shutil.copytree(folders["CLIP"], tmp_path / "0_CLIPModel")
    module = {"path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    ours, expected = (
        answers(each, *TEXTS).answers for each in (load(tmp_path, engine="torch"), clip)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    prompt = {"prompts": {"query": "find "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompt))
    assert load(tmp_path, engine="torch").info.text_tower is None


def test_a_label_that_does_not_fit_stops_the_load(folders, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("cat\n" + "b " * 70)
    with pytest.raises(StartupError, match=r"the label 'b b .* too long.* limit is 77 tokens"):
        load(folders["CLIP"], engine="torch", labels=labels)


def test_a_model_without_a_vocabulary_or_with_labels_refuses_texts(folders, tmp_path):
    bare = shutil.copytree(folders["CLIP"], tmp_path / "m", ignore=shutil.ignore_patterns("tok*"))
    (labels := tmp_path / "labels.txt").write_text("cat\ndog")
    classifier = load(folders["CLIP"], engine="torch", labels=labels)
    for model, cause in ((load(bare, engine="torch"), "no text tower"), (classifier, "--labels")):
        with pytest.raises(BadInputError, match=cause):
            answers(model, "a")
        with pytest.raises(BadInputError, match=f"candidate_labels: .*{cause}"):
            answers(model, PHOTO.read_bytes(), candidate_labels=["a"])
