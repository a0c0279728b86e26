"""Versions come and go under load, and no request fails or gets a mixed answer."""

import os
import resource
import shutil
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import pixrelay
from tests.repository.support import (
    IMAGES,
    add_version,
    answering_version,
    control,
    index,
    order_of,
    steady_load,
)
from tests.support.balancer import Balancer
from tests.support.calls import metric
from tests.support.marks import HOPS_BY_TRANSPORT, large
from tests.support.requests import ok
from tests.support.services import (
    HOPS,
    every_front,
    mib,
    peak_mib,
    running,
    transformer_for,
    wait_until,
)


def predictor_for(repository, mode, *flags, **options):
    at_start = ("--load-model", "*") if mode == "explicit" else ()
    flags = ("--model-repository", repository, "--model-control", mode, *at_start, *flags)
    return running("predictor", *flags, **options)


@pytest.mark.parametrize("swaps", [6, large(20)])
def test_swaps_on_each_hop_fail_nothing_and_keep_no_memory(tmp_path, swaps):
    add_version(models := tmp_path / "models", 1)
    memory, cache = {}, tmp_path / "cache"
    with (
        predictor_for(models, "explicit", "--cache-dir", cache, "--cache-limit", 1) as predictor,
        every_front(predictor) as fronts,
        steady_load(fronts.values()) as seen,
    ):
        for version in range(2, swaps + 2):
            add_version(models, version)
            ok(control(predictor, "load"))
            assert {answering_version(front) for front in fronts.values()} == {version}
            wait_until(lambda v=version: seen[v] > 8, "the load to reach it", 30)
            memory[version - 1] = mib(predictor)
    assert memory[swaps] < 1.1 * memory[2]
    assert len([*cache.rglob("model.xml")]) <= 2  # room is made while the old one still serves


@pytest.fixture(scope="module")
def two_pods(tmp_path_factory):
    add_version(models := tmp_path_factory.mktemp("two_pods"), 1)
    with predictor_for(models, "explicit") as first, predictor_for(models, "explicit") as second:
        yield models, (first, second)


@pytest.mark.large
@pytest.mark.parametrize("hop", HOPS_BY_TRANSPORT)
def test_predictors_that_reload_at_different_times(two_pods, hop):
    models, pods = two_pods
    newest = answering_version(pods[0])
    with ExitStack() as stack:
        ports = [pod.grpc_port if hop == "grpc-v2" else pod.http_port for pod in pods]
        together = stack.enter_context(Balancer(*ports)).host
        fronts = [
            stack.enter_context(transformer_for(SimpleNamespace(host=at, grpc_host=at), hop))
            for at in (together, ",".join(f"127.0.0.1:{port}" for port in ports))
        ]
        with steady_load(fronts) as seen:
            for version in range(newest + 1, newest + 4):
                add_version(models, version)
                for pod in pods:
                    ok(control(pod, "load"))
                    enough = seen.total() + 15
                    wait_until(lambda n=enough: seen.total() > n, "more answers", 30)
        assert [*map(answering_version, fronts)] == [newest + 3] * 2


@pytest.mark.warm_starts
def test_a_polling_predictor_takes_a_new_version_under_load(tmp_path):
    """test_following.py has the other cases, without the wait for each poll."""
    add_version(models := tmp_path / "models", 1)
    add_version(models, 1, "leaving")
    with predictor_for(models, "poll") as predictor:
        add_version(models, 2)
        add_version(models, 1, "new")
        shutil.rmtree(models / "leaving")
        with transformer_for(predictor, "grpc-v2") as front:
            assert "explicit" in control(front, "unload").json()["error"]
            with steady_load([front]) as seen:
                wait_until(lambda: seen[2], "the new version", 30)
            wait_until(
                lambda: ok(front.http.get("/v1/models"))["models"] == ["colours", "new"], "it", 30
            )
            assert [entry["state"] for entry in index(front).values()][:2] == [
                "UNAVAILABLE",
                "READY",
            ]


@pytest.fixture(scope="module")
def canary(tmp_path_factory):
    models = tmp_path_factory.mktemp("canary")
    for version in (0, 1, 2, 3):
        add_version(models, version)
    with predictor_for(models, "explicit") as predictor, every_front(predictor) as fronts:

        def share(text):
            (models / "colours/config.yaml").write_text(text)
            return control(predictor, "load")

        ok(share("traffic: {1: 70, 2: 30}"))
        yield SimpleNamespace(fronts=fronts, share=share, models=models)


def settled(front):
    wait_until(lambda: ok(front.http.get("/v2/models/colours"))["versions"][-1] == "1", "it", 20)
    return front


@pytest.mark.parametrize("way", ["predictor", *HOPS])
def test_traffic_is_shared_and_a_named_version_is_obeyed(canary, way):
    front = settled(canary.fronts[way])
    seen = Counter(answering_version(front) for _ in range(300))
    assert seen.keys() == {1, 2}
    assert 45 < seen[2] < 135  # over five standard deviations each way
    assert metric(front, "version_requests_total", model="colours", version=2) >= seen[2]
    assert metric(front, "version_request_seconds_count", version=2) >= seen[2]

    assert [answering_version(front, f"colours/versions/{v}") for v in (1, 2, 3)] == [1, 2, 3]
    for path in ("/serve/colours/3", "/serve/colours?version=3", "/predictions/colours/3"):
        assert front.http.post(path, content=IMAGES[0]).headers["x-model-version"] == "3"
    assert (
        ok(front.http.post("/v2/models/colours/versions/3/infer", content=IMAGES[0]))[
            "model_version"
        ]
        == "3"
    )
    missing = front.http.post("/v1/models/colours/versions/4:predict", content=IMAGES[0])
    assert missing.status_code == 404
    assert "no version '4'" in missing.json()["error"]


@pytest.mark.parametrize("way", ["predictor", "v1"])
@pytest.mark.parametrize("protocol", HOPS)
def test_the_client_follows_the_traffic_or_names_a_version(canary, way, protocol):
    front = settled(canary.fronts[way])
    url = front.grpc_host if protocol == "grpc-v2" else front.host
    with pixrelay.Client(url, protocol=protocol) as client:
        places = {client.predict(IMAGES[0])[0]["index"] for _ in range(60)}
    assert places == {order_of(1).index(0), order_of(2).index(0)}
    with pixrelay.Client(url, version=3, protocol=protocol) as client:
        assert client.predict(IMAGES[0])[0]["index"] == order_of(3).index(0)
        assert client.metadata()["inputs"][0]["shape"] == [-1, 3, 9, 9]


def test_a_canary_is_withdrawn_at_once_and_bad_traffic_changes_nothing(canary):
    fronts, predictor = [*map(settled, canary.fronts.values())], canary.fronts["predictor"]
    loads = predictor.log.count("loading version")
    with steady_load(fronts):
        for text, cause in [
            ("traffic: {1: 50, 7: 50}", "version 7"),
            ("traffic: {0: 50, 7: 50}", "version 7"),
            ("traffic: {1: 0}", "no version has a share"),
            ("traffic: {1: 110, 2: -10}", "traffic.2"),
            ("traffic: {v1: 100}", "traffic.v1"),
            ("trafic: {1: 100}", "unknown key"),
        ]:
            assert cause in canary.share(text).json()["error"]
            assert ok(predictor.http.get("/v2/models/colours"))["versions"] == ["2", "3", "1"]
        ok(canary.share("\ufeff# Back.\r\ntraffic:\r\n  '1': 100%\r\n  2: 0\r\n"))
        assert {answering_version(front) for front in fronts * 30} == {1}
    assert predictor.log.count("loading version") == loads
    ok(canary.share("traffic: {1: 70, 2: 30}"))


@pytest.mark.warm_starts
def test_a_version_that_is_overwritten_in_place_serves_as_it_was_until_it_is_loaded(tmp_path):
    add_version(models := tmp_path / "models", 1)
    other = add_version(tmp_path, 2)
    with (
        predictor_for(models, "explicit") as predictor,
        transformer_for(predictor, "v2") as front,
    ):

        def red():
            reply = front.http.post("/serve/colours/1", content=IMAGES[0])
            return ok(reply)[0]["index"], reply.headers["x-model-digest"]

        before = red()
        shutil.copytree(other, models / "colours/1", dirs_exist_ok=True)
        assert red() == before
        ok(control(predictor, "load"))
        place, digest = red()
        assert place == order_of(2).index(0) != before[0]
        assert digest != before[1]


def test_a_version_that_would_not_fit_is_refused_reported_and_counted(tmp_path):
    add_version(tmp_path, 1)
    with predictor_for(tmp_path, "explicit", "--memory-limit", "400Mi") as predictor:
        os.truncate(add_version(tmp_path, 2) / "model.bin", 256 << 20)
        with steady_load([predictor]):
            assert "raise --memory-limit" in control(predictor, "load").json()["error"]
        assert "is left for models" in index(predictor)["colours/2"]["reason"]
        assert metric(predictor, "model_refusals_total", model="colours") == 1
        assert answering_version(predictor) == 1
        assert peak_mib(predictor) < 400


def test_a_conversion_that_cannot_be_written_refuses_the_load(tmp_path):
    add_version(tmp_path, 1)
    with predictor_for(tmp_path, "explicit") as predictor:
        (folder := tmp_path / "colours/2").mkdir()
        (folder / "config.yaml").write_text("model: model.py:build")
        layers = "nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 100_000)"
        code = f"from torch import nn\ndef build(): return nn.Sequential({layers})"
        (folder / "model.py").write_text(code)
        resource.prlimit(predictor.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        assert "can't keep the conversion" in control(predictor, "load").text
        assert answering_version(predictor) == 1
