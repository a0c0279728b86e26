"""A run over many files mixes no models, and loses neither its answers nor the user's files."""

import csv
import io
import json
from contextlib import ExitStack

import pytest

import pixrelay
from tests.support.bulk import RED, paused_after_two, write_model
from tests.support.services import run, running

CANARY = "traffic: {1: 55, 2: 45}"


@pytest.fixture(params=["predictor", "transformer"])
def url(request, live_repository):
    return getattr(live_repository, request.param).url


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/red").mkdir(parents=True)
    for number in range(40):
        (tmp_path / f"photos/red/{number:02}.png").write_bytes(RED)
    return tmp_path / "photos"


def test_a_run_under_a_canary_keeps_to_one_version(live_repository, photos):
    name = live_repository.add("classification", CANARY)
    server = "--url", live_repository.transformer.url, "--model", name
    done = run("predict", photos, *server, "--format", "csv")
    rows = csv.DictReader(io.StringIO(done.stdout))
    assert {(row["index"], row["model_version"]) for row in rows} == {("0", "1")}
    assert done.stderr == "40 answered by version 1, 0 failed\n"
    report = run("evaluate", photos, *server).stdout
    assert f"{name}, version 1, at" in report
    assert "1.000 (top-1 accuracy)" in report


def test_a_run_keeps_its_version_when_the_traffic_moves(live_repository, url, tmp_path):
    name = live_repository.add("classification")
    with paused_after_two(tmp_path, "--url", url, "--model", name, "--format", "jsonl") as done:
        live_repository.configure(name, "traffic: {1: 0, 2: 100}")
    records = [json.loads(line) for line in done.out.splitlines()]
    assert [(r["prediction"][0]["index"], r["model_version"]) for r in records] == [(0, "1")] * 4
    assert done.returncode == 0


@pytest.mark.parametrize("change", ["other weights", "unloaded"])
def test_a_run_stops_when_its_model_is_replaced(live_repository, url, tmp_path, change):
    name = live_repository.add()
    with paused_after_two(tmp_path, "--url", url, "--model", name, "--format", "jsonl") as done:
        if change == "unloaded":
            live_repository.configure(name, "traffic: {2: 100}")
        else:
            live_repository.overwrite(name)
    assert [json.loads(line)["prediction"] for line in done.out.splitlines()] == [[1, 0, 0]] * 2
    assert (done.returncode, "model was replaced" in done.err) == (1, True)


def test_a_run_stops_when_another_predictor_takes_the_address(tmp_path):
    first, second = (write_model(tmp_path / f"m{n}", n, "embedding") for n in (0, 1))
    with ExitStack() as stack:
        old = stack.enter_context(running("predictor", "--model", first))
        with paused_after_two(tmp_path, "--url", old.url) as done:
            old.stop()
            stack.enter_context(running("predictor", "--model", second, ports=old.ports))
    assert (done.returncode, len(done.out.splitlines())) == (1, 2)
    assert "model was replaced" in done.err


def test_a_run_may_start_while_the_transformer_knows_the_old_model(live_repository, photos):
    name = live_repository.add("classification")
    live_repository.transformer.wait_for(f"/v2/models/{name}")
    live_repository.overwrite(name, "classification")
    done = run("evaluate", photos, "--url", live_repository.transformer.url, "--model", name)
    assert (done.returncode, "1.000 (top-1 accuracy)" in done.stdout) == (0, True)


def test_a_long_list_is_answered_by_one_model(live_repository, url):
    name = live_repository.add("classification", CANARY)
    reloads = [lambda: live_repository.overwrite(name, "classification")]

    class ReloadsWhenRead:
        def __fspath__(self):
            while reloads:
                reloads.pop()()
            return str(live_repository.root / name / ".red.png")

    def indexes(images):
        return [answer[0]["index"] for answer in client.predict(images)]

    (live_repository.root / name / ".red.png").write_bytes(RED)
    with pixrelay.Client(url, name) as client:
        assert indexes([RED] * 64 * 8) == [0] * 64 * 8
        assert indexes([*[RED] * 64, ReloadsWhenRead()]) == [2] * 65
        assert {client.predict(RED)[0]["index"] for _ in range(40)} == {2, 1}
