"""Keys and certificates change under running services, and no request fails."""

import shutil
from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from pixrelay.errors import StartupError
from pixrelay.serving.keys import Keys
from pixrelay.settings import ServerSettings
from tests.server.test_access import by_https, certificate
from tests.support.calls import PROTOCOLS, all_answered, send
from tests.support.services import HOPS, every_front, running, transformer_for, wait_until
from tests.support.theatre import pictures
from tests.torchserve.archives import by_hand

pytestmark = pytest.mark.warm_starts
ROWS = [[1, 2, 3]]
ONE = pictures(ROWS)


def put(file, content):
    """Whole or not at all, as the kubelet does."""
    file.with_suffix(".new").write_text(content)
    file.with_suffix(".new").replace(file)


def test_a_key_is_replaced_in_three_steps(colours, tmp_path):
    put(main := tmp_path / "main", "old")
    flags = "--api-key", "ignored", "--api-key-file", main, "--api-key-file", tmp_path / "extra"
    with (
        running("predictor", "--model", colours, *flags) as predictor,
        every_front(predictor, *flags) as fronts,
    ):

        def calls(key):
            call = partial(send, protocol="grpc", model="colours", images=ONE)
            return [partial(call, front, headers={"x-api-key": key}) for front in fronts.values()]

        def wait_for(key, status):
            wait_until(lambda: {call().status for call in calls(key)} == {status}, status, 20)

        wait_for("ignored", 401)
        with all_answered(calls("old"), ROWS):
            put(tmp_path / "extra", "new")
            wait_for("new", 200)
        with all_answered(calls("new"), ROWS):
            put(tmp_path / "extra", "new\nold\n")
            put(main, "new")
            put(tmp_path / "extra", "old\nthird")
            wait_for("third", 200)
            (tmp_path / "extra").unlink()
            wait_for("old", 401)
            put(main, "")  # a mistake opens the service to nobody, and shuts nobody out
            wait_until(lambda: "holds no key" in predictor.log, "the log line", 20)
            wait_for("", 401)
        assert predictor.log.count("holds no key") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["a\n#b", " a \r\n\r\n#b\r\n", "# team keys\n#\na\r#b\n\n"])
def test_a_key_file_as_people_save_it(tmp_path, text, encoding):
    (file := tmp_path / "keys").write_bytes(text.encode(encoding))
    assert Keys(ServerSettings(api_key_file=(file,))).now() == ("a", "#b")


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "No such file"), ("\n", "holds no key"), ("a\n“b”", "line 2")]
)
def test_a_bad_key_file_stops_the_start(tmp_path, text, cause):
    if text:
        (tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError, match=cause):
        Keys(ServerSettings(api_key_file=(tmp_path / "keys",)))


def test_a_certificate_and_its_authority_are_renewed(colours, tmp_path):
    for name in ("old", "new", "mounted"):
        (tmp_path / name).mkdir()
    old, new, tls = (certificate(tmp_path / n, "IP:127.0.0.1") for n in ("old", "new", "mounted"))
    shutil.copytree(tmp_path / "old", tmp_path / "mounted", dirs_exist_ok=True)
    put(trusted := tmp_path / "trusted", old.ca.read_text())
    put(both := tmp_path / "both", old.ca.read_text() + new.ca.read_text())
    with ExitStack() as stack:
        started = running("predictor", "--model", colours, *tls.flags, wait_for=None)
        (predictor := stack.enter_context(by_https(started, old))).wait_for("/v2/health/ready")
        fronts = [
            stack.enter_context(transformer_for(predictor, hop, "--predictor-ca", trusted))
            for hop in HOPS
        ]
        calls = [partial(send, front, "v2", "colours", ONE) for front in fronts]
        calls += [partial(send, predictor, p, "colours", ONE, ca=both) for p in ("v2", "grpc")]
        with all_answered(calls, ROWS):
            put(trusted, both.read_text())
            for front in fronts:
                wait_until(lambda f=front: f.log.count("is ready") > 1, "a new connection", 20)
            put(tls.ca, new.ca.read_text())  # for a moment, it doesn't fit the key
            wait_until(lambda: "can't renew" in predictor.log, "the log line", 20)
            put(tls.key, new.key.read_text())
            wait_until(lambda: "renewed the TLS" in predictor.log, "the renewal", 20)
            put(trusted, new.ca.read_text())
            for front in fronts:
                wait_until(lambda f=front: f.log.count("is ready") > 2, "a new connection", 20)
        for protocol in PROTOCOLS:
            assert send(predictor, protocol, "colours", ONE, ca=new.ca).status == 200
        assert send(predictor, "grpc", "colours", ONE, ca=old.ca).status == 503
        with pytest.raises(httpx.TransportError):
            send(predictor, "v1", "colours", ONE, ca=old.ca)


def test_a_relative_key_file_is_renewed_after_an_archive_has_changed_folder(tmp_path):
    by_hand(tmp_path / "m.mar", {"h.py": "def handle(rows, context): return rows"})
    put(tmp_path / "keys", "old")
    with running("predictor", "--model", "m.mar", "--api-key-file", "keys", cwd=tmp_path) as server:
        put(tmp_path / "keys", "new")
        with_old_key = partial(server.http.get, "/v2", headers={"x-api-key": "old"})
        wait_until(lambda: with_old_key().status_code == 401, "the old key to be refused", 20)
