"""--model-control lazy: models are loaded by their requests, and evicted when idle."""

import asyncio
import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from pixrelay.errors import DeadlineError, NotFoundError, StartupError, UnavailableError
from pixrelay.fronts.direct import answer
from pixrelay.serving import account
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.loading import subprocess
from pixrelay_predictor.loading.memory import Footprint
from pixrelay_predictor.loading.model_memory import ModelMemory
from pixrelay_predictor.registry.load_admission import Demand, LoadAdmission, choose_victim
from tests.repository.in_process import counted, in_a_loop, predictor, until
from tests.repository.support import IMAGES, add_version, answering_version, index, write_onnx
from tests.support.calls import metric
from tests.support.requests import ok
from tests.support.services import running, transformer_for

pytestmark = pytest.mark.warm_starts
VERSIONS = {"a": 1, "b": 2, "c": 3, "d": 4}  # each answers in its own way


@pytest.fixture
def models(tmp_path):
    for name, version in VERSIONS.items():
        add_version(tmp_path / "models", version, name)
    return tmp_path / "models"


async def call(pod, names):
    for name in names:
        assert await pod.answers_as(VERSIONS[name], name)


def loads():
    return {name: counted("model_loads_total", model=name) for name in VERSIONS}


@in_a_loop
async def test_callers_share_a_load_and_the_least_recently_used_model_goes(models):
    async with predictor(models, "lazy", max_loaded_models=2) as pod:
        assert await pod.loaded() == set()
        assert await pod.registry.names({}) == [*VERSIONS]
        before, waits = loads(), counted("model_load_wait_seconds_count")
        evictions = counted("model_evictions_total", model="b")
        await call(pod, "ab")
        await call(pod, "a")
        await asyncio.gather(*(call(pod, "c") for _ in range(8)))
        assert await pod.loaded() == {"a", "c"}
        assert [count - before[name] for name, count in loads().items()] == [1, 1, 1, 0]
        assert counted("model_evictions_total", model="b") == evictions + 1
        assert counted("model_load_wait_seconds_count") == waits + 10
        assert counted("models_loaded") == 2
        assert await pod.reason("b", "2") == await pod.reason("d", "4") == "unloaded"


@in_a_loop
async def test_metadata_and_readiness_load_nothing_and_outlast_an_eviction(models):
    async with predictor(models, "lazy", max_loaded_models=1) as pod:
        await call(pod, "a")
        before = loads()
        assert await pod.plane.model_ready("c", "", {})
        assert [await pod.plane.model_ready("b", version, {}) for version in "12"] == [False, True]
        described = (await pod.info("b")).to_metadata()
        for name, version in (("absent", ""), ("b", "7")):
            with pytest.raises(NotFoundError):
                await pod.answers_as(1, name, version)
        assert (await pod.loaded(), loads()) == ({"a"}, before)
        for name in "bab":
            await call(pod, name)
            assert (await pod.info("b")).to_metadata() == described
    async with predictor(models, "poll") as other:
        assert (await other.info("b")).to_metadata() == described


@in_a_loop
async def test_a_probe_copies_no_model(models, tmp_path):
    for version in (2, 3):
        add_version(models, version, "a")
    (models / "a/config.yaml").write_text("traffic: {1: 100}")
    async with predictor(models, "lazy", cache_dir=(cache := tmp_path / "cache")) as pod:
        ready = [await pod.plane.model_ready("a", version, {}) for version in ("", *"1234")]
        assert ready == [True, True, False, True, False]
        await until(lambda: not pod.registry._followers["a"]._jobs)
        assert not [*cache.glob("copy-*")]
        await call(pod, "a")


@in_a_loop
async def test_a_second_conversion_evicts_nothing_and_keeps_no_reload_waiting(monkeypatch):
    for measure in ("left_for_models", "left_for_loads"):
        monkeypatch.setattr(account, measure, lambda _: 100)
    memory = ModelMemory(PredictorSettings(memory_limit="1Gi"))
    loaded = SimpleNamespace(demand=Demand(), is_serving=True, is_idle=True, evict=pytest.fail)
    admission = LoadAdmission(memory, lambda _: loaded, None)

    async def load(name, need, held=None):
        async with admission.admitted(name, need, held, lambda: None):
            pass

    conversion, reload = Footprint(0, 70, 50, needs_conversion=True), Footprint(10, 10, 10)
    async with AsyncExitStack() as held:
        await load("idle", reload, held)
        async with admission.admitted("first", conversion, None, lambda: None):
            second = asyncio.create_task(load("second", conversion))
            await asyncio.sleep(0)
            await load("evicted before", reload, held)
            assert not second.done()
        await second


@in_a_loop
async def test_a_model_in_flight_is_never_evicted_and_a_wait_ends_at_the_deadline(models):
    async with predictor(models, "lazy", max_loaded_models=1, request_timeout=0.2) as pod:
        with await pod.registry.lease("a", "", {}):
            with pytest.raises(DeadlineError):
                await call(pod, "b")
            await until(lambda: not pod.registry._followers["b"].is_awake)  # its load is given up
            waiting = asyncio.create_task(pod.registry.lease("c", "", {}))
            await until(lambda: "c" in pod.registry._followers)
            assert await pod.loaded() == {"a"}
        with await waiting as model:
            assert model.info.name == "c"
            assert await pod.loaded() == {"c"}


@in_a_loop
async def test_a_pinned_model_stays_and_a_broken_one_harms_nothing(models):
    (models / "d/4/model.xml").write_text("")
    pins = "a", "d", "absent"
    async with predictor(models, "lazy", load_model=pins, max_loaded_models=3) as pod:
        assert await pod.loaded() == {"a"}
        (add_version(models, 1, "e") / "model.xml").write_text("")
        add_version(models, 5, "f")
        await pod.poll()
        await call(pod, "bc")
        for name in "de":
            with pytest.raises(UnavailableError):
                await pod.answers_as(1, name)
            assert not await pod.plane.model_ready(name, "", {})
        assert await pod.loaded() == {"a", "b", "c"}
        assert await pod.answers_as(5, "f")
        assert await pod.loaded() == {"a", "c", "f"}

        shutil.rmtree(models / "e/1")
        add_version(models, 1, "e")
        await pod.poll()
        await until(lambda: not counted("repository_faults", model="e"))
        assert await pod.plane.model_ready("e", "", {})
    with pytest.raises(StartupError, match="pins more than"):
        PredictorSettings(model_control="lazy", load_model=pins, max_loaded_models=2)


@in_a_loop
async def test_loaded_and_evicted_models_follow_the_repository(models):
    async with predictor(models, "lazy", max_loaded_models=1) as pod:
        await call(pod, "abc")
        for name in "ac":
            add_version(models, 5, name)
        (models / "b/2/model.xml").write_text("")  # its copy in the cache serves on
        shutil.rmtree(models / "d")
        await pod.poll()
        assert await pod.registry.names({}) == ["a", "b", "c"]
        assert await pod.answers_as(5, "c") and await pod.answers_as(5, "a")
        await call(pod, "b")


@in_a_loop
async def test_a_model_is_converted_once_through_evictions_and_a_rollback(models, monkeypatch):
    children = []
    start = subprocess.start
    monkeypatch.setattr(subprocess, "start", lambda pipe: children.append(pipe) or start(pipe))
    write_onnx(models / "net/1/model.onnx")
    (models / "net/1/hook.py").write_text("class Preprocess: pass")
    (models / "net/1/config.yaml").write_text("recipe: imagenet\npreprocess: hook.py")
    async with predictor(models, "lazy", max_loaded_models=1) as pod:
        described = (await pod.info("net")).to_metadata()
        first = await answer(pod.plane, "net", "", IMAGES[0])
        assert (await pod.info("net")).to_metadata() == described
        await call(pod, "a")
        assert await answer(pod.plane, "net", "", IMAGES[0]) == first

        add_version(models, 2, "net")
        for version in (2, 1):
            (models / "net/config.yaml").write_text(f"traffic: {{{version}: 100}}")
            await pod.poll()
            assert (await pod.info("net")).version == str(version)
        assert (await pod.info("net")).fingerprint == described["properties"]["fingerprint"]
        assert await answer(pod.plane, "net", "", IMAGES[0]) == first
    assert len(children) == 1


@in_a_loop
async def test_evictions_leave_no_module_of_a_shared_hook_behind(models, tmp_path):
    (hook := tmp_path / "hook.py").write_text("class Preprocess: pass")
    (config := tmp_path / "config.yaml").write_text("preprocess: hook.py")
    async with predictor(models, "lazy", max_loaded_models=1, config=config) as pod:
        for name in "abab":
            await answer(pod.plane, name, "", IMAGES[0])
        files = [getattr(m, "__dict__", {}).get("__file__") for m in [*sys.modules.values()]]
        assert files.count(str(hook)) == 1


def tenant(*times, since_load=math.inf, is_idle=True):
    demand = Demand()
    for time in times:
        demand.note(time)
    demand.since_load = min(since_load, len(times))
    return SimpleNamespace(demand=demand, is_idle=is_idle)


STEADY, BURST = [9.0, 9.2, 9.4, 9.6, 9.8], [9.0, 9.01, 9.02, 9.03, 9.04]


@pytest.mark.parametrize(
    ("first", "second", "newcomer", "waited", "victim"),
    [
        (tenant(1, 2, 3), tenant(9), tenant(), 0, "first"),
        (tenant(*BURST), tenant(9.9), tenant(), 0, "first"),
        (tenant(1, is_idle=False), tenant(9), tenant(), 0, "second"),
        # One caller keeps calling the first, and another goes through many.
        (tenant(*STEADY), tenant(9.9), tenant(), 0, "second"),
        (tenant(*STEADY, since_load=1), tenant(9.9), tenant(5), 0, "second"),
        (tenant(*STEADY), tenant(9.9, is_idle=False), tenant(), 5, None),
        # Models that only take turns don't wait for one another.
        (tenant(*STEADY, since_load=1), tenant(9.9), tenant(*STEADY), 0, "first"),
        # Both are in demand.
        (tenant(8.8, *STEADY), tenant(*STEADY), tenant(), 0.5, None),
        (tenant(8.8, *STEADY), tenant(*STEADY), tenant(), 1.5, "second"),
    ],
)
def test_the_choice_of_a_victim(first, second, newcomer, waited, victim):
    assert choose_victim({"first": first, "second": second}, newcomer.demand, 10, waited) == victim


def test_callers_get_the_right_model_through_a_transformer_while_models_come_and_go(models):
    flags = "--model-repository", models, "--model-control", "lazy", "--max-loaded-models", 2
    with running("predictor", *flags) as lazy, transformer_for(lazy, "grpc-v2") as front:
        assert ok(front.http.get("/v2/models/b"))["versions"] == ["2"]
        assert metric(lazy, "model_loads_total") == 0
        with ThreadPoolExecutor(6) as pool:
            names = "abcdacbd" * 3
            answers = [*pool.map(lambda name: answering_version(front, name), names)]
        assert answers == [VERSIONS[name] for name in names]
        assert [entry["state"] for entry in index(front).values()].count("READY") == 2
        assert metric(lazy, "model_evictions_total") == metric(lazy, "model_loads_total") - 2
        assert front.http.post("/serve/absent", content=IMAGES[0]).status_code == 404
