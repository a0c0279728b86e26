"""The Job in k8s/, on a bucket of a real S3 server."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import yaml

from e2e.cluster import LABEL, PHOTO, ROOT, TIMEOUT, wait_for
from tests.support.seaweed import BUCKET, needs_seaweed

PATHS = [f"photos/{number:04}.jpg" for number in range(1000)]
BAD = PATHS[500]


def job_for(release):
    """As a user would edit it."""
    text = (ROOT / "k8s/bulk-job.yaml").read_text()
    text = text.replace("s3://", f"s3://{BUCKET}/")
    text = text.replace("//pixrelay-transformer", f"//{release.resource('transformer')}")
    job = yaml.safe_load(text)
    job["spec"]["template"]["spec"]["containers"][0]["image"] = "pixrelay-transformer:e2e"
    return json.dumps(job)


@needs_seaweed
def test_a_job_whose_pods_are_killed_gives_a_row_each(release, namespace, seaweed, record_property):
    def running_pods():
        selector = "batch.kubernetes.io/job-name=pixrelay-bulk"
        pods = namespace.core.list_namespaced_pod(namespace.name, label_selector=selector).items
        return {pod.metadata.name for pod in pods if pod.status.phase == "Running"} - killed

    def answered():
        return sum(release.served(pod, status="200") for pod in release.pods("transformer"))

    photo = PHOTO.read_bytes()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda p: seaweed.put(p, b"junk" if p == BAD else photo), PATHS))
    release.install()
    namespace.kubectl("apply", "--filename=-", input=job_for(release))
    killed = set()
    for _ in range(2):
        wait_for("three new pods", lambda: len(running_pods()) == 3)
        enough = answered() + 100
        wait_for("some answers", lambda enough=enough: answered() >= enough)
        killed.update(pods := running_pods())
        namespace.kubectl("delete", "pods", *pods, "--grace-period=0", "--force")
    namespace.kubectl(
        "wait", "job/pixrelay-bulk", "--for=condition=Complete", f"--timeout={TIMEOUT}s"
    )
    namespace.kubectl("delete", "job/pixrelay-bulk")

    files = [entry["path"] for entry in seaweed.bucket.list("results/run").collect()]
    contents = [seaweed.bucket.get(file).bytes() for file in files if file.endswith(".parquet")]
    rows = [
        row for each in contents for row in pyarrow.parquet.read_table(io.BytesIO(each)).to_pylist()
    ]
    assert sorted(row["path"] for row in rows) == [f"s3://{BUCKET}/{path}" for path in PATHS]
    assert [row["path"] for row in rows if row["error"]] == [f"s3://{BUCKET}/{BAD}"]
    assert {json.loads(row["prediction"])[0]["label"] for row in rows if not row["error"]} == {
        LABEL
    }
    record_property("rows", f"{len(rows)} in {len(contents)} parts, after {len(killed)} kills")
