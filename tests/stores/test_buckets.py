"""Listings and downloads, in this process. Every store is on loopback, with explicit keys."""

import math
import os
import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from pixrelay.errors import StartupError
from pixrelay.settings import MIB, ModelSettings
from pixrelay.stores import StoreError
from pixrelay.stores.cache import Cache
from pixrelay.stores.places import open_store
from pixrelay.stores.spellings import is_web_file, locate
from pixrelay_predictor.storage.copies import Copies
from pixrelay_predictor.storage.urls import with_downloads
from tests.repository.in_process import in_a_loop, predictor
from tests.repository.servers import KEYS, certificate, flaky_bucket, serving
from tests.repository.support import add_version

LISTED = """<Contents><Key>{}</Key><Size>{}</Size><ETag>a</ETag>
<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"""


@pytest.fixture
def download(tmp_path):
    def download(url):
        with ExitStack() as holder:
            settings = ModelSettings(model=(url,), cache_dir=tmp_path / "deep/cache")
            return Path(with_downloads(settings, holder).model[0])

    return download


@pytest.fixture
def weights(tmp_path):
    (file := tmp_path / "bucket/m/model.pt").parent.mkdir(parents=True)
    file.write_bytes(os.urandom(7 * MIB))
    return file


class Keys(BaseHTTPRequestHandler):
    """Lists, two to a page, keys that SeaweedFS would refuse. It sends `sent` bytes of each."""

    def __init__(self, objects, sent, *args):
        self.objects, self.sent = objects, sent
        super().__init__(*args)

    def do_HEAD(self):
        self.send_error(404)

    def do_GET(self):
        query = {name: value for name, (value,) in parse_qs(urlsplit(self.path).query).items()}
        body = self.listing(query).encode() if query else self.objects[self.path.split("/", 2)[2]]
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.send_header("etag", "a")
        self.send_header("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body if query else body[: self.sent])

    def listing(self, query):
        prefix, names = query.get("prefix", ""), set()
        for key in (key for key in self.objects if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            names.add(prefix + name + slash if "delimiter" in query else key)
        after = query.get("continuation-token") or query.get("start-after", "")
        page = sorted(name for name in names if name > after)[:2]
        text = "".join(
            f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else LISTED.format(name, len(self.objects[name]))
            for name in sorted(page, key=lambda name: name.endswith("/"))
        )
        more = f"<NextContinuationToken>{page[-1]}</NextContinuationToken>" if page else ""
        return f"<R>{text}{more}</R>"

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("odd", "lost"),
    [
        ("notes//a.txt", "notes//"),
        ("m//a.txt", "m//"),
        ("m/2/x//y", "m/2/x//"),
        ("m/2/\t", "m/2//"),
        ("/a.txt", "/"),
    ],
)
def test_a_key_that_cannot_be_listed_costs_only_its_folder(variables, odd, lost):
    good = [f"{name}/1/{n}" for name in ("a", "m", "m-n", "z") for n in range(3)]
    with serving(partial(Keys, {f"prod/{key}": bytes(8) for key in (*good, odd)}, 8)) as host:
        variables(KEYS)
        entries = open_store(f"s3://{host}/models/prod").entries()
    assert [entry.path for entry in entries if not entry.fault] == sorted(good)
    assert [entry.path for entry in entries if entry.fault] == [lost]


@in_a_loop
async def test_a_repository_with_such_keys_serves_and_follows_its_other_models(tmp_path, variables):
    def upload(version, name):
        for file in add_version(tmp_path, version, name).iterdir():
            objects[f"prod/{file.relative_to(tmp_path)}"] = file.read_bytes()

    objects = {"prod/notes//a.txt": b"odd"}
    upload(1, "colours")
    upload(1, "other")
    with serving(partial(Keys, objects, None)) as host:
        variables(KEYS)
        async with predictor(f"s3://{host}/models/prod") as pod:
            objects["prod/other/1//a.txt"] = b"odd"
            upload(2, "colours")
            await pod.poll()
            assert await pod.answers_as(2) and await pod.answers_as(1, "other")
            assert "could not be read" in await pod.reason("other", "1")


@pytest.mark.parametrize(
    ("key", "sent"),
    [
        ("m/../../../../../escaped", 8),
        ("m/a/../../../../../../escaped", 8),
        ("m/{}/escaped", 8),
        ("m/model.pt", 3),
    ],
)
def test_nothing_lands_outside_the_cache_or_in_part(
    tmp_path, variables, download, pauses, key, sent
):
    with serving(partial(Keys, {key.format(tmp_path): bytes(8)}, sent)) as host:
        variables({"AWS_ENDPOINT_URL": f"http://{host}", **KEYS})
        with pytest.raises(StoreError, match=r"can't (read|list) s3://models/m"):
            download("s3://models/m")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} <= {".pixrelay-locks"}


def test_a_download_goes_on_where_its_connection_was_dropped(weights, variables, download, pauses):
    """obstore's own retries are off, as they are once a request is three minutes old."""
    with flaky_bucket(weights.parents[1], most=5 * MIB // 2) as (env, outages):
        variables(env)
        outages |= {"list-type": 4, "model.pt": 4}
        assert (download("s3://models/m") / "model.pt").read_bytes() == weights.read_bytes()
    assert pauses[:8] == [1, 2, 4, 8] * 2
    assert set(pauses[8:]) == {1}  # Progress starts the count again.


@pytest.mark.parametrize("failing", ["list-type", "model.pt"])
def test_a_store_that_stays_down_is_retried_for_a_minute(
    weights, variables, download, pauses, failing
):
    with flaky_bucket(weights.parents[1]) as (env, outages):
        variables(env)
        outages[failing] = math.inf
        with pytest.raises(StoreError, match="503"):
            download("s3://models/m")
    assert sum(pauses) == 60


def test_a_download_that_nobody_wants_stops(tmp_path, weights):
    (cancelled := threading.Event()).set()
    copies = Copies(store := open_store(str(weights.parent)), Cache(tmp_path / "cache", 1 << 30))
    with pytest.raises(StoreError, match="cancelled"), ExitStack() as holder:
        copies.hold(store.entries(), holder, cancelled=cancelled)
    assert not copies.has(store.entries())


@pytest.mark.parametrize(
    ("url", "env"),
    [
        ("s3://HOST/models/m", {}),
        ("s3://http://HOST/models/m/", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}),
        ("s3://models/m", {"AWS_ENDPOINT_URL_S3": "http://HOST"}),
        ("s3://models/m", {"S3_ENDPOINT": "HOST", "S3_USE_HTTPS": "0"}),
        ("s3://models/m", {"S3_ENDPOINT": "http://HOST\n", "awsAnonymousCredential": "true"}),
        ("s3://models/m", {"S3_ENDPOINT": "127.0.0.1:1", "AWS_ENDPOINT_URL": "http://HOST"}),
    ],
)
def test_tritons_and_kserves_spellings_reach_the_server(
    weights, variables, download, pauses, url, env
):
    with flaky_bucket(weights.parents[1]) as (own, _):
        host = own["AWS_ENDPOINT_URL"].removeprefix("http://")
        variables(KEYS | {name: value.replace("HOST", host) for name, value in env.items()})
        assert (download(url.replace("HOST", host)) / "model.pt").stat().st_size == 7 * MIB


def test_kserves_variables_decide_which_certificates_count(tmp_path, weights, variables, pauses):
    cert, tls = certificate(tmp_path)
    with flaky_bucket(weights.parents[1], tls=tls) as (env, _):
        variables(KEYS | {"S3_ENDPOINT": env["AWS_ENDPOINT_URL"].partition("://")[2]})
        with pytest.raises(StoreError, match="Certificate"):
            open_store("s3://models").entries()
        for trust in ({"S3_VERIFY_SSL": "0"}, {"S3_VERIFY_SSL": "1", "AWS_CA_BUNDLE": cert}):
            variables(trust)
            assert [entry.path for entry in open_store("s3://models").entries()] == ["m/model.pt"]


def test_spellings_for_services_that_we_cannot_run(variables):
    kserves = "https://account.blob.core.windows.net/models/prod"
    assert is_web_file(kserves)
    variables({"AZURE_STORAGE_KEY": "a2V5", "S3_ENDPOINT": "s3.test", "S3_USER_VIRTUAL_BUCKET": 1})
    assert (is_web_file(kserves), is_web_file(f"{kserves}/a.pt?sig=1")) == (False, True)
    for found in map(locate, ("as://account/models/prod", kserves)):
        assert (found.root, found.prefix) == ("az://models", "prod")
        assert found.config == {"account_name": "account", "account_key": "a2V5"}
    assert locate("s3://https://host:9000/models/a@2x").prefix == "a@2x"
    assert locate("s3://models").config["endpoint"] == "https://models.s3.test"


@pytest.mark.parametrize(
    ("url", "env", "advice"),
    [
        ("pvc://claim/models", {}, "/mnt/models"),
        ("hf://timm/resnet18", {}, "OWNER/NAME"),
        ("s3://host:9000/models", {"AWS_ENDPOINT_URL_S3": "http://other"}, "contradicts"),
        ("s3://host:9000", {}, "BUCKET/PATH"),
        ("s3://me:hush@models/m", {}, "^s3://models/m: expected"),
        ("s3://me:hu/sh@models/m", {}, "^s3://models/m: expected"),
        ("s3://models/m", {"S3_ENDPOINT": "a:1", "S3_USE_HTTPS": "no"}, "S3_USE_HTTPS: expected"),
    ],
)
def test_other_spellings_are_refused_with_advice(variables, url, env, advice):
    variables(env)
    with pytest.raises(StartupError, match=advice):
        locate(url)


def test_a_web_server_without_ranges_is_read_again(tmp_path, weights, variables, download, pauses):
    cert, tls = certificate(tmp_path)
    variables({"SSL_CERT_FILE": cert})
    sizes = [None, 5 * MIB]

    class DropsOnce(SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            target.write(source.read(sizes.pop()))

    with serving(partial(DropsOnce, directory=weights.parent), tls) as host:
        assert download(f"https://{host}/model.pt").read_bytes() == weights.read_bytes()
    assert pauses == [1]


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StartupError, match=r"obstore is missing.*pip install '\.\[bulk\]'"):
        open_store("s3://models")
