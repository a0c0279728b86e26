"""Transformers that record to a bucket of a real S3 server, or to a volume."""

import json

import pytest

from e2e.cluster import LABEL, MODEL, PHOTO, predict, top, wait_for
from e2e.load import load
from tests.support.recordings import download, lines_in
from tests.support.seaweed import BUCKET, needs_seaweed


@needs_seaweed
@pytest.mark.usefixtures("caller")
def test_two_pods_record_to_one_bucket(release, namespace, seaweed, tmp_path, record_property):
    def total(service, name):
        return sum(release.metric(pod, f"pixrelay_{name}") for pod in release.pods(service))

    def all_have_served(count):
        return all(release.served(pod) >= count for pod in release.pods("transformer"))

    seaweed.put("warm-up", PHOTO.read_bytes())  # its first upload waits for it to add volumes
    record = {"place": f"s3://{BUCKET}/kept", "share": 1, "storageSecretName": "storage"}
    release.install(values={"record": record, "transformer": {"replicas": 2}})
    [predictor] = release.pods("predictor")
    assert "AWS_" not in namespace.kubectl("exec", predictor, "--", "printenv")
    with load(release) as replies:
        wait_for("both pods to serve", lambda: all_have_served(20))
    assert {reply.status for reply in replies} == {200}
    answered = total("transformer", "version_top_score_count")
    assert answered >= len(replies)
    assert total("predictor", "version_top_score_count") == 0
    assert total("transformer", "recording_dropped_photos_total") == 0

    release.scale("transformer", 0)
    release.settle("transformer")
    lines = lines_in(download(seaweed, "kept", tmp_path / "downloaded"))
    assert len(lines) >= answered
    found = {(line["content"], line["model"], line["answer"][0]["label"]) for line in lines}
    assert found == {(PHOTO.read_bytes(), MODEL, LABEL)}
    record_property("recorded", f"{len(lines)} photos for {len(replies)} replies")


def test_recording_to_a_volume(release, namespace):
    release.install(values={"record": {"volume": {"emptyDir": {"sizeLimit": "8Mi"}}, "share": 1}})
    [pod] = release.pods("transformer")
    with release.forward("transformer") as address:
        label, _ = top(predict(address))
    wait_for("the photo", lambda: release.metric(pod, "pixrelay_recorded_photos_total") == 1)
    read = f"cat /mnt/recording/{MODEL}/*/*.answers.jsonl"
    line = json.loads(namespace.kubectl("exec", pod, "--", "sh", "-c", read))
    assert line["answer"][0]["label"] == label == LABEL
