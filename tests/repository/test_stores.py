"""Models from object storage and the web. Every store here is on loopback, with explicit keys."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from pixrelay.errors import StartupError
from pixrelay.resolver.decisions import decisions
from pixrelay.settings import ModelSettings
from pixrelay.stores.places import open_store
from pixrelay_predictor.loading import load
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.storage.urls import with_downloads
from tests.repository.servers import KEYS, certificate, flaky_bucket, serving
from tests.repository.support import (
    add_version,
    answering_version,
    control,
    index,
    steady_load,
    write_onnx,
)
from tests.support import stores
from tests.support.bulk import RED, predict
from tests.support.calls import metric
from tests.support.seaweed import KEY, SECRET, Seaweed, needs_seaweed
from tests.support.services import PIXRELAY, ROOT, run, running, transformer_for, wait_until

pytestmark = pytest.mark.warm_starts
pauses, variables = stores.pauses, stores.variables

FLAKY = "--model-repository", "s3://secret-bucket"
ANY_PORTS = "--http-port", 0, "--grpc-port", 0
# It becomes the service, whose waits for the store and between polls pass 50 times as fast.
HURRIED = (
    PIXRELAY[0],
    "-c",
    """
import sys, threading, time
import pixrelay.cli, pixrelay.stores, pixrelay_predictor.registry.repository as repository
wait = threading.Event.wait
threading.Event.wait = lambda self, seconds=None: wait(
    self, seconds / 50 if sys._getframe(1).f_globals is vars(pixrelay.stores) else seconds
)
pixrelay.stores.monotonic = lambda: 50 * time.monotonic()
repository.POLL_EVERY = 0.1
del sys.argv[1:4]
pixrelay.cli.main()
""",
)


@pytest.fixture(scope="module", autouse=True)
def starting_seaweed(tmp_path_factory):
    """It takes many seconds to start, so the tests that don't need it come first."""
    server, files = Seaweed(tmp_path_factory.mktemp("seaweed")), tmp_path_factory.mktemp("files")
    add_version(files, 1)
    write_onnx(files / "net.onnx")
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        yield pool.submit(lambda: stack.enter_context(server).upload(files, "plain") or server)


@pytest.fixture
def seaweed(starting_seaweed, variables):
    variables((server := starting_seaweed.result()).variables)
    return server


@pytest.fixture
def loaded(tmp_path, caplog):
    """Downloads and loads a model in this process, and gives its name and decisions."""
    caplog.set_level("DEBUG")

    def loaded(*model, **settings):
        caplog.clear()
        settings = ModelSettings(
            model=model, cache_dir=tmp_path / "cache", device="cpu", **settings
        )
        with ExitStack() as holder:
            info = load(*model_specs(with_downloads(settings, holder))).info
        return "\n".join([info.name, *map(str, decisions(info))])

    return loaded


def canary(models):
    for version in (1, 2):
        add_version(models, version)
    (models / "colours/config.yaml").write_text("traffic: {1: 99, 2: 1}")
    return models


def check(*flags, cache, env):
    return run(
        "check",
        "--cache-dir",
        cache,
        "--log-level",
        "debug",
        *flags,
        "examples/coffee.jpg",
        env=env,
    )


@pytest.mark.parametrize("flag", ["--model", "--model-repository"])
def test_an_endpoint_without_a_scheme_stops_the_start_with_one_line(flag):
    env = {"AWS_ENDPOINT_URL": "127.0.0.1:1", **KEYS}
    done = run("predictor", *ANY_PORTS, flag, "s3://models/m", env=env, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "pixrelay: AWS_ENDPOINT_URL: expected a URL that starts with http:// or https://"
    ]


def test_a_base_exception_while_loading_stops_the_start(tmp_path):
    (hook := tmp_path / "hook.py").write_text("raise BaseException('a panic')")
    flags = "--model", add_version(tmp_path, 1), "--preprocess", hook
    done = run("predictor", *ANY_PORTS, *flags, timeout=60)
    assert done.returncode == 1
    assert done.stderr.endswith("BaseException: a panic\n")


def test_a_repository_outlasts_its_store(tmp_path):
    add_version(tmp_path, 1)
    with (
        flaky_bucket(tmp_path) as (env, outages),
        running(
            "predictor", *FLAKY, "--model-control", "poll", env=env, prefix=HURRIED
        ) as predictor,
        transformer_for(predictor, "grpc-v2") as front,
    ):
        with steady_load([front]):
            outages["/"] = math.inf
            wait_until(lambda: metric(predictor, "store_errors_total"), "a failed listing", 30)
        add_version(tmp_path, 2)
        outages.clear()
        wait_until(lambda: answering_version(front) == 2, "the new version", 40)
        assert predictor.log.count("what is loaded keeps serving") == 1


def test_one_file_comes_by_https_and_its_signature_is_never_shown(
    tmp_path, loaded, variables, pauses, caplog, capfd
):
    cert, tls = certificate(tmp_path)
    write_onnx(tmp_path / "net.onnx")
    asked, shown = [], []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    def fetch(file):
        try:
            said = loaded(f"https://{host}/{file}?sig=hush")
        except StartupError as error:
            said = str(error)
        shown.extend([said, caplog.text, *capfd.readouterr()])
        return said

    with serving(partial(Files, directory=tmp_path), tls) as host:
        assert "certificate" in fetch("net.onnx").lower()
        variables({"SSL_CERT_FILE": cert})
        assert fetch("net.onnx").startswith("net\n")
        assert "404" in fetch("no.onnx")
    assert (asked, pauses) == (["/net.onnx?sig=hush", "/no.onnx?sig=hush"], [])
    assert "hush" not in "".join(shown)


def test_a_new_predictor_retries_a_store_that_gives_503(tmp_path):
    with flaky_bucket(canary(tmp_path)) as (env, outages):
        # obstore itself tries each request four times.
        outages |= {"list-type": 4, "config.yaml": 4, "colours/1/": 4}
        with running("predictor", *FLAKY, env=env, prefix=HURRIED) as predictor:
            properties = predictor.http.get("/v2/models/colours").json()["properties"]
    assert json.loads(properties["traffic"]) == {"1": 99, "2": 1}
    assert predictor.log.count("retrying in") == 3


def test_a_new_predictor_exits_if_the_store_keeps_failing_for_the_largest_share(tmp_path):
    with flaky_bucket(canary(tmp_path)) as (env, outages):
        outages["colours/1/"] = math.inf
        with running("predictor", *FLAKY, env=env, prefix=HURRIED, wait_for=None) as predictor:
            assert predictor.process.wait(150) == 1
    assert "retrying in" in predictor.log
    assert "version 1 has the largest share" in predictor.log.splitlines()[-1]


def test_callers_are_never_told_where_the_files_are(tmp_path):
    add_version(tmp_path, 1)
    for name, text in [("path", "labels: /secret-labels"), ("url", "model: s3://secret-bucket/m")]:
        (add_version(tmp_path, 1, name) / "config.yaml").write_text(text)
    flags = "--model-control", "explicit", "--cache-dir", tmp_path / ".secret cache"
    with (
        flaky_bucket(tmp_path) as (env, outages),
        running("predictor", *FLAKY, *flags, env=env) as predictor,
        transformer_for(predictor, "grpc-v2") as front,
    ):
        outages["colours/1/"] = math.inf
        replies = [control(front, "load", name) for name in ("colours", "path", "url")]
        outages["list-type"] = math.inf
        replies.append(control(predictor, "load"))
        entries = [*index(predictor).values(), *index(front).values()]
        told = [reply.text for reply in replies] + [entry["reason"] for entry in entries]
        assert [text for text in told if re.search(r"secret|127\.0", text)] == []
        assert [reply.status_code for reply in replies] == [503, 400, 400, 503]
        for private in ("s3://secret-bucket/colours/1", "/secret-labels", env["AWS_ENDPOINT_URL"]):
            assert private in predictor.log
        assert "can't read s3://secret-bucket: " in predictor.log


@needs_seaweed
@pytest.mark.parametrize(
    ("model", "more", "name"),
    [
        (["s3://models/plain/colours/1"], {}, "colours"),
        (["mine=s3://models/plain/colours/1/"], {}, "mine"),
        ([], {}, "colours"),
        (["s3://models/plain/net.onnx"], {"recipe": "imagenet"}, "net"),
    ],
)
def test_a_file_or_folder_is_downloaded_once(seaweed, loaded, variables, caplog, model, more, name):
    variables({"STORAGE_URI": "s3://models/plain/colours"})
    first, log = loaded(*model, **more), caplog.text
    assert first.startswith(f"{name}\n")
    assert loaded(*model, **more) == first
    assert ("copying" in log, "copying" in caplog.text) == (True, False)


@needs_seaweed
def test_an_onnx_file_in_a_bucket_loads_as_it_does_from_a_disk(seaweed, tmp_path, loaded):
    graph, constants = "z = Mul(x, c) y = GlobalAveragePool(z)", "<float[3,1,1] c = {1, 2, 3}>"
    external = {"location": "model.onnx.data", "size_threshold": 0, "save_as_external_data": True}
    recipe = {"size": {"height": 8, "width": 8}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for file in ("flat/vit/model.onnx", "deep/vit/onnx/model.onnx"):
        write_onnx(tmp_path / "models" / file, graph, constants, **external)
        (tmp_path / "models" / file[:8] / "preprocessor_config.json").write_text(json.dumps(recipe))
    seaweed.upload(tmp_path / "models", "exports")
    for spec in ("flat/vit/model.onnx", "deep/vit/onnx/model.onnx", "deep/vit/onnx"):
        remote = loaded(f"s3://models/exports/{spec}")
        assert remote == loaded(f"{tmp_path}/models/{spec}")
        assert "preprocessor_config.json" in remote


@needs_seaweed
def test_a_configs_trial_photo_comes_from_the_bucket_too(seaweed, tmp_path):
    for name, photo in (("beside", "mine.jpg"), ("inside", "1/mine.jpg"), ("lost", "other.jpg")):
        write_onnx((model := tmp_path / "models" / name) / "1/model.onnx")
        (model / photo).write_bytes((ROOT / "examples/coffee.jpg").read_bytes())
        config = model / photo.replace(Path(photo).name, "config.yaml")
        config.write_text("recipe: imagenet\ntrial_photo: mine.jpg")
    seaweed.upload(tmp_path / "models", "trials")
    flags = "--model-repository", "s3://models/trials", "--exit-on-error", "false"
    done = check(*flags, cache=tmp_path / "cache", env=seaweed.variables)
    assert re.findall(r"^(\w+), version", done.stdout, re.MULTILINE) == ["beside", "inside"]
    assert "trial_photo: there is no file lost/mine.jpg" in done.stderr


@needs_seaweed
def test_a_changed_object_replaces_its_copy(seaweed, tmp_path, loaded):
    for version in (1, 2):
        seaweed.upload(add_version(tmp_path, version), "changing")
        said = loaded("s3://models/changing", cache_limit=1)
        assert ("channels BGR" in said) == (version == 1)
    assert len([*(tmp_path / "cache").rglob("model.xml")]) == 1


@needs_seaweed
@pytest.mark.parametrize(
    ("url", "env", "cause"),
    [
        ("s3://models/plain/absent", {}, "no file or folder at s3://models/plain/absent"),
        ("s3://models/plain/col", {}, "no file or folder"),
        ("s3://absent/model", {}, "NoSuchBucket"),
        (
            "s3://models/plain/colours",
            {"AWS_SECRET_ACCESS_KEY": f"{SECRET}?"},
            "SignatureDoesNotMatch",
        ),
        ("s3://models/plain/colours", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "refused"),
        ("s3://models/plain/colours", {"AWS_SESSION_TOKEN": "two\nlines"}, "the credentials"),
    ],
)
def test_a_failure_names_its_cause_and_no_credential(
    seaweed, loaded, variables, pauses, caplog, capfd, url, env, cause
):
    variables(env)
    with pytest.raises(StartupError, match=cause) as raised:
        loaded(url)
    shown = "".join([str(raised.value), caplog.text, *capfd.readouterr()])
    assert SECRET not in shown and KEY not in shown
    assert sum(pauses) == (60 if cause == "refused" else 0)


@needs_seaweed
def test_a_newline_after_a_key_or_an_endpoint_is_stripped(seaweed, loaded, variables):
    variables({name: f"{value}\n" for name, value in seaweed.variables.items()})
    assert loaded("s3://models/plain/colours").startswith("colours\n")


@needs_seaweed
def test_a_config_that_becomes_empty_changes_nothing_and_is_reported(seaweed, tmp_path):
    configs = {
        "colours/config.yaml": "traffic: {1: 100}",
        "colours/config.pbtxt": "max_batch_size: 2",
        "colours/1/config.yaml": "scores: softmax",
    }
    seaweed.upload(canary(tmp_path), "emptied")
    for path, text in configs.items():
        seaweed.bucket.put(f"emptied/{path}", text.encode())
    flags = "--model-repository", "s3://models/emptied", "--model-control", "explicit"
    with running("predictor", *flags, "--load-model", "*", env=seaweed.variables) as predictor:
        for (path, text), blank in product(configs.items(), (b"", b" \n")):
            seaweed.bucket.put(f"emptied/{path}", blank)
            assert f"{path} has become empty" in control(predictor, "load").text
            assert f"{path} has become empty" in index(predictor)["colours/1"]["reason"]
            assert metric(predictor, "repository_faults", model="colours")
            assert answering_version(predictor) == 1
            seaweed.bucket.put(f"emptied/{path}", text.encode())
        seaweed.bucket.put("emptied/colours/config.yaml", b"# traffic: {1: 100}")
        assert control(predictor, "load").is_success
        assert answering_version(predictor) == 2


@needs_seaweed
def test_a_refusal_by_the_store_is_not_retried(seaweed, tmp_path):
    done = check("--model-repository", "s3://absent/m", cache=tmp_path, env=seaweed.variables)
    assert "NoSuchBucket" in done.stderr.splitlines()[-1]
    assert "retrying" not in done.stderr


@needs_seaweed
def test_predict_reads_and_writes_a_bucket(seaweed, tmp_path, live_repository):
    photos = ["a b.png", "é/100%.png", "x#?*[1].png", "%41.png", "d.e/f.png"]
    others = {"empty.png": b"", "video.mp4": bytes(2 << 20), ".hidden.png": RED}
    for name, content in (dict.fromkeys(photos, RED) | others).items():
        seaweed.bucket.put(f"my photos/{name}", content)
    server = "--url", live_repository.predictor.url, "--model", live_repository.add()
    command = "s3://models/my photos/", *server, "--output", "s3://models/my photos/out/"
    assert "5 answered by version 1, 2 failed, 0 done before" in predict(*command).output
    seaweed.bucket.put("my photos/0.png", RED)
    assert "1 answered by version 1, 0 failed, 7 done before" in predict(*command).output
    for found in seaweed.bucket.list("my photos/out").collect():
        (tmp_path / Path(found["path"]).name).write_bytes(seaweed.bucket.get(found["path"]).bytes())
    rows = [(row["path"], row["embedding"]) for row in pq.read_table(tmp_path).to_pylist()]
    expected = dict.fromkeys([*photos, "0.png"], (1, 0, 0)) | {"empty.png": None, "video.mp4": None}
    assert sorted(rows) == sorted(
        (f"s3://models/my photos/{name}", vector and [*vector]) for name, vector in expected.items()
    )
    one = predict("s3://models/my photos/a b.png", *server, "--format", "jsonl")
    assert json.loads(one.stdout)["prediction"] == [1, 0, 0]
    assert "no file or folder at" in str(predict("s3://models/my", *server).exception)

    output = open_store("s3://models/once")
    assert [output.create("a", content) for content in (b"first", b"second")] == [True, False]
