"""Recording and the top score's histogram on real services, and the commands that read it."""

import json
import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pixrelay.cli import pixrelay
from pixrelay.imaging.recipe import Recipe
from pixrelay_predictor.optimize.photos import Album
from tests.interop.test_other_predictors import json_only
from tests.support.calls import PROTOCOLS, metric, samples, send
from tests.support.colours import PRIMARIES, write_colours
from tests.support.recordings import lines_in
from tests.support.requests import b64, ok, png, v1_raw
from tests.support.services import running, transformer_for
from tests.support.theatre import pictures
from tests.torchserve.archives import by_hand

PHOTOS = RED, GREEN, BLUE = pictures(PRIMARIES.values())
GREY = png((9, 9, 9))
HANDLER = """
def handle(data, context):
    return data and [[{"label": "x", "score": len(row["body"]) / 1000}] for row in data]
"""


def command(*args):
    return CliRunner().invoke(pixrelay, [*map(str, args)])


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    """`plain` has two versions. A transformer relays the photos of `hooked`."""
    root = tmp_path_factory.mktemp("models")
    write_colours(root / "plain/1")
    write_colours(root / "plain/2", order=(2, 1, 0))
    (root / "plain/config.yaml").write_text("traffic: {1: 100}")
    hooked = write_colours(root / "hooked/1")
    (hooked / "config.yaml").write_text("preprocess: hook.py")
    (hooked / "hook.py").write_text("class Preprocess:\n def preprocess(self, b, *_): return b")
    with running("predictor", "--model-repository", root) as service:
        yield service


@pytest.fixture(scope="module")
def run(predictor, tmp_path_factory):
    """A transformer's traffic, which nothing but its stop has had the time to write."""
    folder = tmp_path_factory.mktemp("run") / "kept"
    with transformer_for(predictor, "grpc-v2", "--record", folder, "--record-share", 1) as front:
        for protocol, photo in zip(PROTOCOLS, PHOTOS, strict=True):
            assert send(front, protocol, "plain", [photo]).status == 200
        v1_raw(front, "plain/versions/2", GREY)
        v1_raw(front, "hooked", GREY)
        scores = [s for s in samples(front) if s.name.startswith("pixrelay_version_top_score")]
        assert front.stop() == 0
    counted = metric(predictor, "version_top_score_count")
    return SimpleNamespace(folder=folder, scores=scores, counted_by_predictor=counted)


def test_sigterm_writes_what_is_queued(run):
    lines = lines_in(run.folder)
    assert [(line["model"], line["version"], line["content"]) for line in lines] == [
        *(("plain", "1", photo) for photo in PHOTOS),
        ("plain", "2", GREY),
        ("hooked", "1", GREY),
    ]
    assert [line["answer"][0]["label"] for line in lines[:3]] == [*PRIMARIES]


def test_each_photos_top_score_is_counted_once_under_its_version(run):
    def by_version(name, **labels):
        found = (s for s in run.scores if s.name.endswith(name))
        matching = (s for s in found if labels.items() <= s.labels.items())
        return {f"{s.labels['model']}/{s.labels['version']}": s.value for s in matching}

    assert by_version("_count") == {"plain/1": 3, "plain/2": 1, "hooked/1": 1}
    assert by_version("_bucket", le="0.4") == {"plain/1": 0, "plain/2": 1, "hooked/1": 1}
    assert by_version("_sum") == pytest.approx({"plain/1": 3, "plain/2": 1 / 3, "hooked/1": 1 / 3})
    assert run.counted_by_predictor == 0


def test_predict_reads_only_the_photos_and_they_are_not_counted_again(run, predictor):
    done = command("predict", run.folder, "--url", predictor.url, "--model=plain", "--format=jsonl")
    assert done.exit_code == 0, done.output
    paths = [json.loads(line)["path"] for line in done.stdout.splitlines()]
    assert sorted(paths) == sorted(str(line["path"]) for line in lines_in(run.folder))
    assert metric(predictor, "version_top_score_count") == 0


def test_evaluate_compares_versions_on_one_models_photos(run, predictor):
    first, second = (f"{predictor.url}/v2/models/plain/versions/{n}" for n in (1, 2))
    done = command(
        "evaluate", run.folder / "plain", "--url", first, "--against", second, "--format=json"
    )
    report = json.loads(done.stdout)
    assert (done.exit_code, report["answered"], report["failed"]) == (0, 4, 0)
    assert [figure["value"] for figure in report["figures"]] == [0.75]  # the grey is a tie


def test_a_models_folder_is_never_taken_for_a_class(run, predictor, tmp_path):
    shutil.copytree(run.folder / "plain", tmp_path / "red")
    done = command("evaluate", tmp_path, "--url", predictor.url, "--model=plain")
    assert done.exit_code == 1
    assert "is a recording, whose folders are no classes" in f"{done.output}{done.exception}"


def test_optimize_reads_only_the_photos(run):
    album = Album(str(run.folder))
    assert (len([*album.photos(Recipe())]), album.skipped) == (4, [])


def test_a_callers_name_for_a_third_party_model_decides_no_path(tmp_path):
    pages = {f"/v1/models/{name}": {} for name in ("m", "chosen")}
    with json_only(pages) as server:
        host = f"127.0.0.1:{server.server_port}"
        flags = "--record", tmp_path, "--record-share", 1
        with transformer_for(SimpleNamespace(host=host, grpc_host=host), "v1", *flags) as front:
            answer = v1_raw(front, "m", RED)[0]
    [line] = lines_in(tmp_path)
    assert (line["path"].parts[-3], line["model"], line["answer"]) == ("_other", "m", answer)


@pytest.mark.large
def test_serve_records_a_handlers_photos_once(tmp_path):
    archive = by_hand(tmp_path / "m.mar", {"h.py": HANDLER}, modelName="m")
    flags = "--model", archive, "--record", "kept", "--record-share", 1, "--workers", 2
    with running("serve", *flags, cwd=tmp_path) as front:
        answers = [ok(front.http.post("/predictions/m", content=RED))]
        body = {"instances": [{"photo": {"b64": b64(photo)}} for photo in (GREY, BLUE)]}
        answers += ok(front.http.post("/v1/models/m:predict", json=body))["predictions"]
        assert metric(front, "version_top_score_count") == 3
    kept = {line["content"]: line["answer"] for line in lines_in(tmp_path / "kept")}
    assert kept == dict(zip((RED, GREY, BLUE), answers, strict=True))
    assert len(lines_in(tmp_path / "kept")) == 3
