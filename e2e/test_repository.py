"""Two predictors that follow a bucket of a real S3 server, which runs beside the tests."""

import time
from collections import Counter

import pytest

from e2e.cluster import ROOT, wait_for
from e2e.load import load
from tests.support.seaweed import needs_seaweed

MODEL = ROOT / "tests/predictor/optimized_v1"  # it names the strongest channel
# The photo is red. With one version's recipe and the other's labels, it would be blue.
CONFIGS = {
    "1": "labels: [red, green, blue]",
    "2": "labels: [blue, green, red]\nrecipe: {channels: BGR}",
}
ANSWERS = {"1": ("red", 0), "2": ("red", 2)}


@needs_seaweed
@pytest.mark.usefixtures("caller")
def test_a_new_version_a_canary_and_a_lost_store(release, namespace, seaweed, record_property):
    def upload(version):
        seaweed.bucket.put(f"repo/channels/{version}/config.yaml", CONFIGS[version].encode())
        seaweed.upload(MODEL, f"repo/channels/{version}")

    def in_every_log(text):
        return all(text in namespace.kubectl("logs", pod) for pod in release.pods("predictor"))

    def versions_of_the_next(count):
        start = len(replies)
        wait_for("enough requests", lambda: len(replies) >= start + count)
        return Counter(reply.version for reply in replies[start : start + count])

    upload("1")
    repository = {"modelRepository": "s3://models/repo", "modelControl": "poll", "replicas": 2}
    release.install(values={"predictor": repository | {"storageSecretName": "storage"}})
    with load(release, "channels") as replies:
        wait_for("both pods to serve", lambda: all(map(release.served, release.pods("predictor"))))
        started = time.monotonic()
        upload("2")
        wait_for("version 2 alone", lambda: versions_of_the_next(200) == {"2": 200})
        record_property("took over in", f"{(seconds := time.monotonic() - started):.1f} s")
        assert seconds < 30

        seaweed.bucket.put("repo/channels/config.yaml", b"traffic: {1: 90, 2: 10}")
        wait_for("the new shares", lambda: in_every_log("1 (90%), 2 (10%)"))
        time.sleep(6)  # a transformer reads them every 5 s
        record_property("shares", dict(shares := versions_of_the_next(2000)))
        assert shares["2"] / 2000 == pytest.approx(0.1, abs=0.03)

        seaweed.stop()
        wait_for("the store to be missed", lambda: in_every_log("what is loaded keeps serving"))
        assert versions_of_the_next(500).keys() == {"1", "2"}
    assert [r for r in replies if r.status != 200 or r.answer != ANSWERS[r.version]] == []
    record_property("failed", f"0 of {len(replies)}")
