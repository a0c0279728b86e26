"""Models from object storage and the web. Every store here is on loopback, with explicit keys."""

import json
import math
import re
import ssl
import subprocess
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from itertools import product
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from tests.repository.servers import KEYS, flaky_bucket, serving
from tests.repository.support import (
    add_version,
    answering_version,
    control,
    index,
    steady_load,
    write_onnx,
)
from tests.support.calls import metric
from tests.support.seaweed import KEY, SECRET, Seaweed, needs_seaweed
from tests.support.services import ROOT, run, running, transformer_for, wait_until

FLAKY = "--model-repository", "s3://secret-bucket"
ANY_PORTS = "--http-port", 0, "--grpc-port", 0


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        files = tmp_path_factory.mktemp("files")
        add_version(files, 1)
        write_onnx(files / "net.onnx")
        server.upload(files, "plain")
        yield server


@pytest.fixture(scope="module", autouse=True)
def pod_in_an_outage(tmp_path_factory):
    """It retries for a minute, so it runs beside the other tests, and the last one looks at it."""
    with flaky_bucket(canary(tmp_path_factory.mktemp("outage"))) as (env, outages):
        outages["colours/1/"] = math.inf
        with running("predictor", *FLAKY, env=env, wait_for=None) as predictor:
            yield predictor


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


@needs_seaweed
@pytest.mark.parametrize(
    ("flags", "env", "name"),
    [
        (["--model", "s3://models/plain/colours/1"], {}, "colours"),
        (["--model", "mine=s3://models/plain/colours/1/"], {}, "mine"),
        ([], {"STORAGE_URI": "s3://models/plain/colours"}, "colours"),
        (["--model", "s3://models/plain/net.onnx", "--recipe", "imagenet"], {}, "net"),
    ],
)
def test_a_file_or_folder_is_downloaded_once(seaweed, tmp_path, flags, env, name):
    first, second = (check(*flags, cache=tmp_path, env=seaweed.variables | env) for _ in range(2))
    assert first.stdout.startswith(f"{name}\n"), first.stderr
    assert "error" not in first.stdout
    assert first.stdout == second.stdout
    assert ("copying" in first.stderr, "copying" in second.stderr) == (True, False)


@needs_seaweed
@pytest.mark.parametrize(
    ("file", "spec"),
    [("model.onnx", "model.onnx"), ("onnx/model.onnx", "onnx/model.onnx"), ("onnx/m.onnx", "onnx")],
)
def test_an_onnx_file_in_a_bucket_loads_as_it_does_from_a_disk(seaweed, tmp_path, file, spec):
    graph, constants = "z = Mul(x, c) y = GlobalAveragePool(z)", "<float[3,1,1] c = {1, 2, 3}>"
    external = {"location": f"{Path(file).name}.data", "size_threshold": 0}
    write_onnx(tmp_path / "vit" / file, graph, constants, save_as_external_data=True, **external)
    recipe = {"size": {"height": 8, "width": 8}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(recipe))
    seaweed.upload(tmp_path / "vit", tmp_path.name)
    local, remote = (
        check("--model", f"{root}/{spec}", cache=tmp_path / "cache", env=seaweed.variables)
        for root in (tmp_path / "vit", f"s3://models/{tmp_path.name}")
    )
    assert (remote.returncode, remote.stdout) == (local.returncode, local.stdout), remote.stderr
    assert "preprocessor_config.json" in remote.stdout + remote.stderr.splitlines()[-1]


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
def test_a_changed_object_replaces_its_copy(seaweed, tmp_path):
    for version in (1, 2):
        seaweed.upload(add_version(tmp_path, version), "changing")
        done = check(
            "--model", "s3://models/changing", cache=tmp_path / "cache", env=seaweed.variables
        )
        assert ("channels BGR" in done.stdout) == (version == 1), done.stderr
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
def test_a_failure_names_its_cause_and_no_credential(seaweed, tmp_path, url, env, cause):
    done = check("--model", url, cache=tmp_path, env=seaweed.variables | env)
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]
    assert SECRET not in done.stderr and KEY not in done.stderr


@pytest.mark.parametrize("flag", ["--model", "--model-repository"])
def test_an_endpoint_without_a_scheme_stops_the_start_with_one_line(flag):
    env = {"AWS_ENDPOINT_URL": "127.0.0.1:1", **KEYS}
    done = run("predictor", *ANY_PORTS, flag, "s3://models/m", env=env, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "pixrelay: AWS_ENDPOINT_URL: expected a URL that starts with http:// or https://"
    ]


@needs_seaweed
def test_a_newline_after_a_key_or_an_endpoint_is_stripped(seaweed, tmp_path):
    env = {name: f"{value}\n" for name, value in seaweed.variables.items()}
    done = check("--model", "s3://models/plain/colours", cache=tmp_path, env=env)
    assert done.stdout.startswith("colours\n"), done.stderr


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
        running("predictor", *FLAKY, "--model-control", "poll", env=env) as predictor,
        transformer_for(predictor, "grpc-v2") as front,
    ):
        with steady_load([front]):
            outages["/"] = math.inf
            wait_until(lambda: metric(predictor, "store_errors_total"), "a failed listing", 30)
        add_version(tmp_path, 2)
        outages.clear()
        wait_until(lambda: answering_version(front) == 2, "the new version", 40)
        assert predictor.log.count("what is loaded keeps serving") == 1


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


class OneObject(BaseHTTPRequestHandler):
    """An S3 server that lists a name which SeaweedFS would refuse, or cuts its content short."""

    def __init__(self, key, sent, *args):
        self.key, self.sent = key, sent
        super().__init__(*args)

    def do_HEAD(self):
        self.send_error(404)

    def do_GET(self):
        about = "<Size>8</Size><ETag>a</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
        listing = f"<R><Contents><Key>{escape(self.key)}</Key>{about}</Contents></R>".encode()
        self.send_response(200)
        self.send_header("content-length", len(listing) if "?" in self.path else 8)
        self.send_header("etag", "a")
        self.send_header("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(listing if "?" in self.path else bytes(self.sent))


@pytest.mark.parametrize(
    ("key", "sent"),
    [
        ("m/../../../../../escaped", 8),
        ("m/a/../../../../../../escaped", 8),
        ("m/{}/escaped", 8),
        ("m/model.pt", 3),
    ],
)
def test_nothing_lands_outside_the_cache_or_in_part(tmp_path, key, sent):
    with serving(partial(OneObject, key.format(tmp_path), sent)) as host:
        env = {"AWS_ENDPOINT_URL": f"http://{host}", **KEYS}
        done = check("--model", "s3://models/m", cache=tmp_path / "deep/cache", env=env)
    assert "can't read s3://models/m" in done.stderr.splitlines()[-1]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_one_file_comes_by_https_and_its_signature_is_never_shown(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test"
    about = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), *about.split(), "-out", cert, "-keyout", key], check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    write_onnx(tmp_path / "net.onnx")
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with serving(partial(Files, directory=tmp_path), tls) as host:
        found, absent, untrusted = (
            check("--model", f"https://{host}/{file}?sig=hush", cache=tmp_path / "cache", env=env)
            for file, env in [
                ("net.onnx", {"SSL_CERT_FILE": cert}),
                ("no.onnx", {"SSL_CERT_FILE": cert}),
                ("net.onnx", {}),
            ]
        )
    assert found.stdout.startswith("net\n"), found.stderr
    assert asked == ["/net.onnx?sig=hush", "/no.onnx?sig=hush"]
    assert "404" in absent.stderr
    assert "certificate" in untrusted.stderr.lower()
    assert all("hush" not in done.stdout + done.stderr for done in (found, absent, untrusted))


def test_a_new_predictor_retries_a_store_that_gives_503(tmp_path):
    with flaky_bucket(canary(tmp_path)) as (env, outages):
        # obstore itself tries each request four times.
        outages |= {"list-type": 4, "config.yaml": 4, "colours/1/": 4}
        done = check(*FLAKY, cache=tmp_path / ".cache", env=env)
    assert "version 1 (99% of the traffic)" in done.stdout, done.stderr
    assert done.stderr.count("retrying in") == 3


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
def test_a_refusal_by_the_store_is_not_retried(seaweed, tmp_path):
    done = check("--model-repository", "s3://absent/m", cache=tmp_path, env=seaweed.variables)
    assert "NoSuchBucket" in done.stderr.splitlines()[-1]
    assert "retrying" not in done.stderr


def test_a_new_predictor_exits_if_the_store_keeps_failing_for_the_largest_share(pod_in_an_outage):
    assert pod_in_an_outage.process.wait(150) == 1
    assert "retrying in" in pod_in_an_outage.log
    assert "version 1 has the largest share" in pod_in_an_outage.log.splitlines()[-1]
