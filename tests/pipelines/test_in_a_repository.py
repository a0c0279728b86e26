"""A pipeline follows its two models as they are uploaded, split, evicted and removed."""

import asyncio
import shutil
from collections import Counter
from unittest.mock import patch

import pytest

from pixrelay import Client
from pixrelay.errors import StartupError, UnavailableError
from pixrelay.fronts.direct import answer
from pixrelay.protocol.headers import FINGERPRINT
from pixrelay_predictor.registry import faults
from tests.pipelines.scenes import scene
from tests.repository.in_process import in_a_loop, predictor
from tests.repository.support import add_version, control, order_of
from tests.support.requests import b64, ok
from tests.support.services import running, transformer_for

PHOTO = scene((320, 192), ("red", None, (0, 0, 99, 99)), ("green", None, (160, 90, 300, 190)))
PASSING_HOOK = """
class Preprocess:
    def postprocess(self, data, state, collect, *, answer):
        return answer
"""


@pytest.fixture
def repository(members, tmp_path):
    shutil.copytree(members["patches"], tmp_path / "patches/1")
    add_version(tmp_path, 1)
    return tmp_path


def define(repository, fields="detect: patches, then: colours", name="both", version=1, more=""):
    (folder := repository / name / str(version)).mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(f"pipeline: {{{fields}}}\n{more}")


def assert_from_version(boxes, version):
    """Each version has its own recipe and order of classes, so any mix shows."""
    tops = [(box["classes"][0]["label"], box["classes"][0]["index"]) for box in boxes]
    assert tops == [("red", order_of(version).index(0)), ("green", order_of(version).index(1))]


@pytest.mark.parametrize(
    ("fields", "more", "cause"),
    [
        ("detect: patches, then: species", "", "then: no model named 'species'"),
        ("detect: patches/3, then: colours", "", "detect: patches has no version '3'"),
        ("detect: colours, then: colours", "", "task classification, and it needs detection"),
        ("detect: patches, then: patches", "", "it needs classification or embedding"),
        ("detect: patches, then: colours, classes: [gren]", "", "the nearest are 'green'"),
        ("detect: patches, then: colours, classes: [1]", "", "class 1 is 'green'"),
        ("detect: patches, then: colours, classes: 'red, green'", "", "several as a list"),
        ("detect: both, then: colours", "", "both is a pipeline itself"),
        ("detect: patches", "", "pipeline.then: Field required"),
        ("detect: patches, then: timm/resnet18", "", "expected a served model's name"),
        ("detect: patches, then: colours, classes: []", "", "name at least one"),
        ("detect: patches, then: colours", "labels: [a]", "which has no labels"),
    ],
)
@in_a_loop
async def test_a_pipeline_that_cannot_run_does_not_load(repository, fields, more, cause):
    define(repository, fields, more=more)
    with pytest.raises(StartupError, match=cause):
        async with predictor(repository):
            pass


@in_a_loop
async def test_hooks_that_could_not_run_are_refused(repository):
    hook = "class Preprocess:\n    def postprocess(self, data, state, collect): return data"
    define(repository, name="raw", more="preprocess: hook.py")
    (repository / "raw/1/hook.py").write_text(hook)
    define(repository, "detect: patches, then: hooked")
    (add_version(repository, 1, "hooked") / "hook.py").write_text(hook)
    (repository / "hooked/1/config.yaml").write_text("preprocess: hook.py")
    define(repository, "detect: b, then: colours", "a")
    define(repository, "detect: a, then: colours", "b")
    (add_version(repository, 1, "tiles") / "config.yaml").write_text("tile: 64")
    async with predictor(repository, exit_on_error=False) as served:
        assert await served.loaded() == {"patches", "colours", "hooked"}
        assert "keyword-only parameter answer" in await served.reason("raw", "1")
        assert "hooked has a hook of its own" in await served.reason("both", "1")
        assert "tile needs a detector" in await served.reason("tiles", "1")


@in_a_loop
async def test_it_follows_its_models(repository):
    define(repository, "detect: patches, then: late")
    with patch.object(faults, "_FIRST_PAUSE", 0):
        async with predictor(repository, exit_on_error=False) as served:
            assert "no model named 'late'" in await served.reason("both", "1")
            digests = set()
            for version in 1, 2:
                add_version(repository, version, "late")
                await served.poll()
                assert_from_version(await answer(served.plane, "both", "", PHOTO), version)
                digests.add((info := await served.info("both")).digest)
                assert info.members == ("patches/1", f"late/{version}")
            assert len(digests) == 2
            shutil.rmtree(repository / "late")
            await served.poll()
            assert not await served.plane.model_ready("both", "", {})
            with pytest.raises(UnavailableError, match="then: no model named 'late'"):
                await answer(served.plane, "both", "", PHOTO)


@pytest.mark.parametrize("control", ["poll", "lazy"])
@in_a_loop
async def test_the_config_file_can_define_one_beside_a_repository(repository, control):
    (config := repository / ".config.yaml").write_text(
        "models: {both: {pipeline: {detect: patches, then: colours}}}"
    )
    async with predictor(repository, control, config=config) as served:
        assert_from_version(await answer(served.plane, "both", "", PHOTO), 1)
        assert await served.loaded() == {"both", "patches", "colours"}
        add_version(repository, 2)
        await served.poll()
        assert_from_version(await answer(served.plane, "both", "", PHOTO), 2)


@pytest.mark.parametrize(
    ("name", "folder", "control", "cause"),
    [
        ("colours", "", "poll", "can't hold a model too"),
        ("a/b", "", "poll", "can't name a model"),
        ("both", ".empty", "lazy", "no model of"),
    ],
)
@in_a_loop
async def test_a_config_files_pipeline_hides_no_fault(repository, name, folder, control, cause):
    (config := repository / ".config.yaml").write_text(
        f"models: {{{name}: {{pipeline: {{detect: patches, then: species}}}}}}"
    )
    (place := repository / folder).mkdir(exist_ok=True)
    with pytest.raises(StartupError, match=cause):
        async with predictor(place, control, config=config):
            pass


@in_a_loop
async def test_under_lazy_it_works_with_room_for_one_model(repository):
    define(repository)
    async with predictor(repository, "lazy", max_loaded_models=1) as served:
        assert await served.plane.model_ready("both", "", {})
        assert (await served.info("both")).members == ("patches/1", "colours/1")
        assert await answer(served.plane, "both", "", scene((64, 64))) == []
        assert await served.loaded() == {"both", "patches"}
        for boxes in await asyncio.gather(
            *(answer(served.plane, "both", "", PHOTO) for _ in "abc")
        ):
            assert_from_version(boxes, 1)
        assert await served.loaded() == {"both", "colours"}


@in_a_loop
async def test_loading_it_again_brings_back_a_model_that_was_unloaded(repository):
    define(repository)
    async with predictor(repository, "explicit", load_model=("both",)) as served:
        await served.registry.control("unload", "colours", {})
        assert not await served.plane.model_ready("both", "", {})
        await served.registry.control("load", "both", {})
        assert_from_version(await answer(served.plane, "both", "", PHOTO), 1)


def test_a_transformers_own_pipeline_loads_lazy_models_and_needs_the_key(repository, tmp_path):
    (config := tmp_path / ".config.yaml").write_text(
        "models: {own: {pipeline: {detect: patches, then: colours}}}"
    )
    flags = "--model-control=lazy", "--max-loaded-models=1", "--api-key=secret"
    with (
        running("predictor", "--model-repository", repository, *flags) as back,
        transformer_for(back, "grpc-v2", "--config", config, "--model-name=own") as front,
    ):
        for path in "/v1/models", "/v2/models/own", "/v2/models/other":
            assert front.http.get(path).status_code == 401
        reply = front.http.post("/serve/own", content=PHOTO, headers={"x-api-key": "secret"})
        assert_from_version(ok(reply), 1)


def test_a_requests_crops_go_to_one_version_through_a_split_and_a_replacement(repository):
    add_version(repository, 2)
    (repository / "colours/config.yaml").write_text("traffic: {1: 50, 2: 50}")
    define(repository)
    define(repository, "detect: patches, then: colours/1", "pinned")
    for version in 1, 2:
        define(repository, name="hooked", version=version, more="preprocess: hook.py")
        (repository / f"hooked/{version}/hook.py").write_text(PASSING_HOOK)
    (repository / "hooked/config.yaml").write_text("traffic: {1: 50, 2: 50}")
    define(repository, name="fronted")
    (config := repository / ".front.yaml").write_text(
        "models: {fronted: {preprocess: hooked/1/hook.py}}"
    )

    def version_of(front, model="both"):
        body = {"instances": [{"b64": b64(PHOTO)}] * 4}
        reply = front.http.post(f"/v1/models/{model}:predict", json=body)
        answers = ok(reply)["predictions"]
        version = reply.headers["x-pipeline-models"].removeprefix("patches/1, colours/")
        for boxes in answers:
            assert_from_version(boxes, version)
        return version

    names = "both", "pinned", "hooked", "fronted"
    flags = "--model-control=explicit", *(f"--load-model={name}" for name in names)
    with (
        running("predictor", "--model-repository", repository, *flags, "--max-images=8") as back,
        transformer_for(back, "grpc-v2", "--max-images=8", "--config", config) as front,
    ):
        for service in back, front:
            assert Counter(version_of(service) for _ in range(25)).keys() == {"1", "2"}
            assert {version_of(service, "pinned") for _ in range(8)} == {"1"}
            replies = (service.http.post("/serve/hooked", content=PHOTO) for _ in range(25))
            assert {reply.headers["x-model-version"] for reply in replies} == {"1", "2"}
        assert {version_of(back, "hooked") for _ in range(25)} == {"1", "2"}
        assert {version_of(front, "hooked") for _ in range(8)} == {"2"}
        assert {version_of(front, "fronted") for _ in range(25)} == {"1", "2"}
        with Client(front.url, "both") as client:  # a list of several requests keeps to one too
            assert len({str(boxes) for boxes in client.predict([PHOTO] * 24)}) == 1
        stale = {FINGERPRINT: ok(front.http.get("/v2/models/both"))["properties"]["fingerprint"]}
        add_version(repository, 3)
        (repository / "colours/config.yaml").write_text("traffic: {3: 100}")
        ok(control(back, "load"))  # behind the transformer's back
        assert {version_of(service) for service in (back, front) for _ in range(4)} == {"3"}
        reply = front.http.post("/v2/models/both/infer", content=PHOTO, headers=stale)
        assert reply.status_code == 412
        reply = front.http.post("/serve/pinned", content=PHOTO)
        assert (reply.status_code, "no version '1'" in reply.text) == (503, True)
