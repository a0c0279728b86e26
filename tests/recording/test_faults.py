"""A real S3 server that works, stops and freezes, and a file system that is really full."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from pixrelay.process.ports import free_ports
from pixrelay.settings import MIB
from tests.support.calls import metric
from tests.support.recordings import download, heavy_photo, lines_in
from tests.support.requests import ok, png
from tests.support.seaweed import BUCKET, SECRET, Seaweed, needs_seaweed
from tests.support.services import mib, peak_mib, reset_peak, run, running, wait_until

pytestmark = pytest.mark.large

PHOTO = heavy_photo(MIB)
_MOST_GROWTH = 64 + 48  # MiB: the queue, and what requests and the allocator keep


def recording(colours, place, **options):
    flags = "--model", colours, "--record", place, "--record-share", 1
    return running("predictor", *flags, **options)


def flood(service, requests):
    """Every request must be answered. Returns how far the RSS rose, in MiB."""
    reset_peak(service)
    before = mib(service)
    for _ in range(requests):
        assert ok(service.http.post("/serve/colours", content=PHOTO))[0]["label"] == "red"
    growth = peak_mib(service) - before
    print(f"{requests} photos of 1 MiB: RSS rose by {growth:.0f} MiB from {before:.0f}")
    return growth


def dropped(service, **labels):
    return metric(service, "recording_dropped_photos_total", **labels)


def wait_for_recorded(service, count):
    wait_until(lambda: metric(service, "recorded_photos_total") >= count, f"{count} photos")


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@needs_seaweed
def test_two_pods_share_a_bucket_which_the_commands_read(colours, seaweed, tmp_path):
    place, env = f"s3://{BUCKET}/shared", seaweed.variables
    photos = [png((shade, 0, 0)) for shade in range(100, 140)]
    with recording(colours, place, env=env) as one, recording(colours, place, env=env) as other:
        for index, photo in enumerate(photos):
            ok((one, other)[index % 2].http.post("/serve/colours", content=photo))
        wait_for_recorded(one, 20)
        wait_for_recorded(other, 20)
        done = run("predict", place, "--url", one.url, "--format=jsonl", env=env)
        assert (done.returncode, len(done.stdout.splitlines())) == (0, 40), done.stderr
        urls = "--url", one.url, "--against", other.url
        done = run("evaluate", f"{place}/colours", *urls, "--format=json", env=env)
        assert (done.returncode, json.loads(done.stdout or "{}").get("answered")) == (0, 40), done
    lines = lines_in(download(seaweed, "shared", tmp_path))
    assert sorted(line["content"] for line in lines) == sorted(photos)
    assert json.loads((tmp_path / "pixrelay-recording.json").read_text()) == {"format_version": 1}


@needs_seaweed
def test_optimize_calibrates_on_a_recording_in_a_bucket(colours, seaweed, tmp_path):
    place, env = f"s3://{BUCKET}/calibration", seaweed.variables
    with recording(colours, place, env=env) as service:
        for photo in PHOTO, *(png((shade, 0, 0)) for shade in range(100, 111)):
            ok(service.http.post("/serve/colours", content=photo))
        wait_for_recorded(service, 12)
    flags = "--calibration", place, "--output", tmp_path / "built"
    done = run("optimize", "--model", colours, *flags, env=env)
    print(done.stdout, done.stderr)
    assert (done.returncode, "Skipped" in done.stdout + done.stderr) == (0, False)
    assert (tmp_path / "built/pixrelay.json").exists()


@needs_seaweed
def test_a_wrong_key_stops_the_start(colours, seaweed):
    env = seaweed.variables | {"AWS_SECRET_ACCESS_KEY": f"not-{SECRET}"}
    ports = "--http-port={} --grpc-port={}".format(*free_ports(2)).split()
    done = run("predictor", "--model", colours, "--record", f"s3://{BUCKET}/x", *ports, env=env)
    assert done.returncode == 1
    assert "--record: can't write" in done.stderr and SECRET not in done.stderr


@needs_seaweed
def test_a_frozen_store_fails_no_request_and_holds_up_no_stop(colours, seaweed):
    with recording(colours, f"s3://{BUCKET}/frozen", env=seaweed.variables) as service:
        os.kill(seaweed.pid, signal.SIGSTOP)
        try:
            assert flood(service, 600) < _MOST_GROWTH
            assert dropped(service, reason="queue") > 500
            started = time.monotonic()
            assert service.stop() == 0
            assert time.monotonic() - started < 15  # an upload waits for 60 s
            assert "photos were not recorded" in service.log
        finally:
            os.kill(seaweed.pid, signal.SIGCONT)


@needs_seaweed
def test_a_stopped_store_fails_no_start_and_no_request(colours, seaweed, tmp_path):
    seaweed.stop()
    with recording(colours, f"s3://{BUCKET}/stopped", env=seaweed.variables) as service:
        assert "photos are dropped until that changes" in service.log
        idle = mib(service)
        for sent in (300, 600, 900):
            flood(service, 300)
            assert peak_mib(service) - idle < _MOST_GROWTH
            wait_until(lambda sent=sent: dropped(service) == sent, "every photo to be counted")
        seaweed.start()
        flood(service, 3)
        wait_for_recorded(service, 3)
    assert [line["content"] for line in lines_in(download(seaweed, "stopped", tmp_path))] == [
        PHOTO
    ] * 3
    assert (tmp_path / "pixrelay-recording.json").exists()


@pytest.mark.parametrize("is_full_at_start", [False, True])
def test_a_full_disk_fails_no_request(colours, tmp_path, is_full_at_start):
    fill = 'head -c 8M /dev/zero > "$0/other"' if is_full_at_start else "true"
    script = f'mount -t tmpfs -o size=8m tmpfs "$0" && {fill} && exec "$@"'
    prefix = "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path
    if subprocess.run([*map(str, prefix), "true"], capture_output=True).returncode:
        pytest.skip("needs a user namespace, to mount a small file system")
    with recording(colours, tmp_path / "kept", prefix=prefix) as service:
        disk = Path(f"/proc/{service.process.pid}/root{tmp_path}")
        assert flood(service, 600) < _MOST_GROWTH
        kept = 0 if is_full_at_start else 7
        wait_until(lambda: dropped(service) == 600 - kept, "every photo to be counted")
        assert dropped(service, reason="full") > 0
        assert [line["content"] for line in lines_in(disk / "kept")] == [PHOTO] * kept
        for file in (disk / "other", *disk.glob("kept/*/*/*")):
            file.unlink(missing_ok=True)
        flood(service, 1)
        wait_for_recorded(service, kept + 1)
