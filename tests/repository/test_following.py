"""A running predictor follows its repository, and no fault there makes it worse."""

import asyncio
import json
import logging
import math
import shutil

import pytest
from prometheus_client import REGISTRY

from pixrelay.errors import UnavailableError
from pixrelay_predictor.registry import faults, version_loader
from tests.repository.in_process import counted, in_a_loop, predictor, until
from tests.repository.servers import flaky_bucket
from tests.repository.support import add_version


@pytest.fixture
def models(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    add_version(tmp_path / "models", 1)
    return tmp_path / "models"


@pytest.fixture
def outages(models, monkeypatch):
    """Of the same repository, as s3://bucket."""
    with flaky_bucket(models) as (env, outages):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        yield outages


def edit_manifest(folder, **changes):
    manifest = json.loads((file := folder / "pixrelay.json").read_text())
    file.write_text(json.dumps(manifest | changes))
    return manifest


@in_a_loop
async def test_a_broken_version_is_reported_once_and_loaded_when_it_is_mended(models, caplog):
    async with predictor(models) as pod:
        whole = (graph := add_version(models, 2) / "model.xml").read_bytes()
        graph.write_bytes(whole[:200])
        for _ in range(2):
            await pod.poll()
            assert await pod.answers_as(1)
        assert "checksum" in await pod.reason("colours", "2")
        assert counted("repository_faults", model="colours") == 1
        assert caplog.text.count("checksum") == 1

        graph.write_bytes(whole)
        await pod.poll()
        assert await pod.answers_as(2)
        assert counted("repository_faults", model="colours") == 0


@pytest.mark.parametrize("control", ["poll", "lazy"])
@in_a_loop
async def test_an_empty_repository_is_a_fault_of_the_store(models, caplog, control):
    async with predictor(models, control) as pod:
        assert await pod.answers_as(1)
        errors = counted("store_errors_total")
        (models / "colours").rename(models / ".away")
        await pod.poll()
        assert counted("store_errors_total") == errors + 2
        assert await pod.answers_as(1)
        assert caplog.text.count("is empty; what is loaded keeps serving") == 1


@pytest.mark.parametrize("control", ["poll", "lazy"])
@in_a_loop
async def test_a_version_waits_for_its_config_on_old_and_new_predictors(models, control):
    async with predictor(models, control) as old:
        assert await old.answers_as(1)
        labels = edit_manifest(add_version(models, 2), labels=None, task="raw")["labels"]
        await old.poll()
        async with predictor(models, control) as new:
            for pod in (old, new):
                assert await pod.answers_as(1)
                assert "lacks labels, which version 1 has" in await pod.reason("colours", "2")
            assert counted("repository_faults", model="colours") == 1
            (models / "colours/2/config.yaml").write_text(f"labels: {labels}")
            for pod in (old, new):
                await pod.poll()
                assert await pod.answers_as(2)


@pytest.mark.parametrize(
    ("config", "part"),
    [
        ("scores: sigmoid", "scores: sigmoid"),
        ("task: raw", "task: raw"),
        ("preprocess: hook.py", "a Preprocess class"),
    ],
)
@in_a_loop
async def test_a_version_waits_for_the_other_keys_of_its_config(models, config, part):
    def configure(version):
        (models / f"colours/{version}/hook.py").write_text("class Preprocess: pass")
        (models / f"colours/{version}/config.yaml").write_text(config)

    configure(1)
    async with predictor(models) as old:
        add_version(models, 2)
        await old.poll()
        async with predictor(models) as new:
            for pod in (old, new):
                assert (await pod.info()).version == "1"
                assert f"lacks {part}, which version 1 has" in await pod.reason("colours", "2")
        configure(2)
        await old.poll()
        assert (await old.info()).version == "2"


@in_a_loop
async def test_a_version_that_has_what_the_last_config_states_needs_none(models):
    config = "labels: [a, b, c]\ntask: classification\nrecipe: {size: 8}"
    (models / "colours/1/config.yaml").write_text(config)
    add_version(models, 2)
    async with predictor(models) as pod:
        assert await pod.answers_as(2)


@in_a_loop
async def test_polling_outlasts_an_unexpected_error_and_a_deleted_model_leaves_no_series(models):
    add_version(models, 1, "gone")
    async with predictor(models, poll_every=0.01) as pod:
        store = pod.registry._store

        def fail_once():
            del store.entries
            raise RuntimeError("a library's own fault")

        store.entries = fail_once
        await until(lambda: store.entries is not fail_once)
        shutil.rmtree(models / "gone")
        await until(lambda: "gone" not in pod.registry._models)
        assert REGISTRY.get_sample_value("pixrelay_repository_faults", {"model": "gone"}) is None


@in_a_loop
async def test_loads_that_hang_do_not_stop_other_models(models, monkeypatch):
    monkeypatch.setattr(version_loader, "_LONGEST_TURN", 0.01)
    monkeypatch.setattr(version_loader, "_COMPILES_AT_ONCE", 1)
    async with predictor(models) as pod:
        load, hanging = pod.registry._opener.load, []

        async def load_or_hang(spec, need):
            if spec.name == "stuck":
                hanging.append(spec)
                await asyncio.Event().wait()
            return await load(spec, need)

        pod.registry._opener.load = load_or_hang
        add_version(models, 1, "stuck")
        await pod.poll(settling="colours")
        await until(lambda: hanging)
        add_version(models, 2)
        await pod.poll(settling="colours")
        await until(lambda: pod.registry._models["colours"].metadata.traffic == {"2": 100})
        assert await pod.answers_as(2)


@in_a_loop
async def test_imagenets_recipe_does_not_stand_in_for_a_config_that_is_late(models):
    async with predictor(models, recipe="imagenet") as pod:
        edit_manifest(add_version(models, 2), recipe=None)
        await pod.poll()
        assert "lacks a recipe of its own" in await pod.reason("colours", "2")
        (models / "colours/config.yaml").write_text("traffic: {2: 100}")
        await pod.poll()
        assert (await pod.info()).version == "2"


@in_a_loop
async def test_an_embedders_traffic_is_never_split(models, caplog):
    for version in (1, 2):
        edit_manifest(add_version(models, version, "vectors"), labels=None, task="embedding")
    (models / "vectors/config.yaml").write_text("traffic: {1: 60, 2: 40}")
    async with predictor(models) as pod:
        assert (await pod.info("vectors")).traffic == {"1": 100}
        assert (await pod.info("vectors", "2")).version == "2"
        assert "an embedder's traffic is never split" in caplog.text


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.yaml", "traffic: {{{}: 100}}"),
        ("config.pbtxt", "version_policy {{ specific {{ versions: {} }} }}"),
    ],
)
@in_a_loop
async def test_a_rollback_and_other_models_wait_for_no_download(models, outages, file, text):
    config = models / "colours" / file
    config.write_text(text.format(1))
    async with predictor("s3://bucket") as pod:
        add_version(models, 2)
        config.write_text(text.format(2))
        await pod.poll()
        assert await pod.answers_as(2)

        outages |= {"colours/1/": math.inf, "colours/3/": math.inf}  # the copy of 1 must do
        add_version(models, 3)
        config.write_text(text.format(3))
        add_version(models, 4, "other")
        await pod.poll(settling="other")
        assert await pod.answers_as(4, "other")

        config.write_text(text.format(1))
        await pod.poll(settling="other")
        await until(lambda: pod.registry._models["colours"].metadata.traffic == {"1": 100})
        assert await pod.answers_as(1)


@in_a_loop
async def test_files_that_no_config_names_hold_nothing_up(models, caplog):
    (models / "colours/names.txt").write_text("a\nb\nc")
    (models / "colours/1/config.yaml").write_text("labels: ../names.txt")
    async with predictor(models) as pod:
        (models / "colours/config.yaml").write_text("traffic: {1: 1, 2: 0}")
        add_version(models, 2)
        for epoch in range(3):
            for file in ("train.log", "losses.csv", "2/train.log"):
                (models / "colours" / file).write_text("0.1\n" * epoch)
            await pod.registry.poll()
            await until(lambda: pod.registry._followers["colours"].is_at_rest)
        assert await pod.answers_as(2, asked="2")
        assert caplog.text.count("loading version 1") == 1
        assert caplog.text.count("colours/losses.csv keeps changing") == 1

        (models / "colours/names.txt").write_text("x\ny\nz")
        await pod.poll()
        assert (await pod.info()).labels == ("x", "y", "z")
        assert caplog.text.count("loading version 2") == 1


@in_a_loop
async def test_a_key_that_cannot_be_listed_affects_only_its_model(models, outages):
    add_version(models, 1, "other")
    async with predictor("s3://bucket") as pod:
        entries = pod.registry._store.entries
        bad = entries()[0]._replace(path="other/", size=0, stamp="", fault="a key has //")
        pod.registry._store.entries = lambda: [
            *(e for e in entries() if "other" not in e.path),
            bad,
        ]
        add_version(models, 2)
        await pod.poll()
        assert await pod.answers_as(2) and await pod.answers_as(1, "other")
        assert "could not be read" in await pod.reason("other", "1")


@in_a_loop
async def test_retries_back_off(models, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(faults, "monotonic", lambda: clock[0])
    async with predictor(models, cache_dir=(cache := tmp_path / "cache")) as pod:
        shutil.rmtree(cache)
        cache.touch()
        add_version(models, 2)
        errors = counted("store_errors_total")
        for clock[0] in range(0, 300, 5):
            await pod.poll()
        assert 5 <= counted("store_errors_total") - errors <= 8
        assert await pod.answers_as(1)
        cache.unlink()
        clock[0] += 121
        await pod.poll()
        assert await pod.answers_as(2)


@in_a_loop
async def test_a_model_that_is_not_served_says_where_to_look(models):
    async with predictor(models) as pod:
        (add_version(models, 1, "new") / "model.xml").write_text("")
        await pod.poll()
        with pytest.raises(UnavailableError, match="the repository's index says why"):
            await pod.info("new")
