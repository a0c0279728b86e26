"""The bounds of a folder and of the queue, and places that are wrong."""

import asyncio
import fcntl
import json
import shutil
from datetime import UTC, datetime

import pytest
from prometheus_client import REGISTRY

from pixrelay.errors import StartupError
from pixrelay.protocol.texts import text_payload
from pixrelay.serving.recording import recorder, writers
from pixrelay.serving.recording.samples import Sample, may_hold_a_photo, photos_of
from pixrelay.settings import MIB, PredictorSettings
from pixrelay.stores import StoreFullError
from pixrelay.stores.recordings import folder_for, recorded_name
from tests.support.in_process import serving
from tests.support.recordings import bytes_in, heavy_photo, lines_in
from tests.support.requests import b64

PHOTO = heavy_photo(50_000)


def write(*each, photos=4, times=1):
    """All the writers at once, each in a thread of its own. Returns the batches' outcomes."""

    async def batches(writer):
        sample = Sample([PHOTO], "m", datetime.now(UTC), {}, b"[]")
        return [await writer.write(photos_of([sample] * photos)) for _ in range(times)]

    async def together():
        return [one for its in await asyncio.gather(*map(batches, each)) for one in its]

    return asyncio.run(together())


def test_writers_that_share_a_folder_keep_to_its_limit_and_delete_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_COUNT_EVERY", 0)
    (own := tmp_path / "notes.txt").write_text("the user's own")
    outcomes = write(*(writers.writer_for(str(tmp_path), MIB) for _ in range(4)), times=3)
    kept = lines_in(tmp_path)
    assert sum(outcome.written for outcome in outcomes) == len(kept)
    assert 0.8 * MIB < bytes_in(tmp_path) <= MIB

    (tmp_path / "pixrelay-recording.json").write_text('{"format_version": 1, "bytes": 0}')
    [(_, error)] = write(restarted := writers.writer_for(str(tmp_path), MIB))
    assert isinstance(error, StoreFullError) and "--record-limit" in str(error)
    assert bytes_in(tmp_path) <= MIB
    assert all(line["path"].exists() for line in kept) and own.exists()

    shutil.rmtree(tmp_path / "m")
    restarted._next_count = 1  # as if a few seconds had passed
    assert write(restarted) == [(4, None)]
    shutil.rmtree(tmp_path)
    assert write(restarted) == [(4, None)]
    assert json.loads((tmp_path / "pixrelay-recording.json").read_text())["format_version"] == 1


def test_a_writer_that_runs_out_of_time_leaves_no_photo_without_its_answer(tmp_path, monkeypatch):
    (writer := writers.writer_for(str(tmp_path), MIB)).deadline = 1.5
    monkeypatch.setattr(writers, "monotonic", lambda: len([*tmp_path.glob("m/*/*.png")]))
    [(written, error)] = write(writer)
    assert written == len(lines_in(tmp_path)) == 2
    assert "the service is stopping" in str(error)


def test_the_queue_counts_an_answer_for_each_photo_in_a_hooks_json():
    body = json.dumps({"photos": [b64(heavy_photo(16)) for _ in range(50)]}).encode()
    sample = Sample([body], "m", datetime.now(UTC), {}, json.dumps([0.25] * 1000).encode())
    sizes = [len(photo.file.content) + len(photo.line) for photo in photos_of([sample])]
    assert len(sizes) == 50 and sum(sizes) < sample.memory


def test_a_text_is_no_photo_even_if_it_is_base64_of_one():
    assert may_hold_a_photo(b64(PHOTO).encode())
    assert not may_hold_a_photo(text_payload(b64(PHOTO)))


@pytest.mark.parametrize("name", ["..", "a/../b", ".hidden", "", "é\n", "x" * 300, "_other2"])
def test_any_models_name_gives_one_visible_folder_of_its_own(name):
    [model] = folder_for(name).split("/")
    assert model.isascii() and model.isprintable() and model[0] != "." and len(model) < 128
    assert model != folder_for(f"{name}/")


def test_a_photo_that_is_moved_to_a_class_folder_is_no_longer_a_recorded_one(tmp_path):
    write(writers.writer_for(str(tmp_path), MIB), photos=1)
    [line] = lines_in(tmp_path)
    assert recorded_name(str(line["path"])) == "/".join(line["path"].parts[-2:])
    assert not recorded_name(f"labelled/cat/{line['file']}")


def test_a_writer_that_is_stuck_holds_up_no_request_and_no_stop(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_FLUSH_SECONDS", 0.1)
    photo, settings = heavy_photo(2 * MIB), {"record_share": 1, "memory_limit": 64 << 30}

    def dropped():
        name = "pixrelay_recording_dropped_photos_total"
        return REGISTRY.get_sample_value(name, {"reason": "queue"})

    async def scenario(marker):
        async with serving(colours, record=str(tmp_path), **settings) as (plane, http):
            fcntl.flock(marker, fcntl.LOCK_EX)  # as a pod would that froze while it wrote
            before = dropped()
            for _ in range(50):
                assert (await http.post("/serve/colours", content=photo)).status_code == 200
            assert 60 * MIB < plane.admission.account.held <= 64 * MIB
            assert dropped() - before == 50 - 31

    with (tmp_path / "pixrelay-recording.json").open("w") as marker:
        asyncio.run(scenario(marker))


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3:/bucket/photos", "expected a folder, or a URL"),
        ("s4://bucket/photos", "expected s3://, gs:// or az://"),
        ("{}/file/photos", "can't write .*file/photos: Not a directory"),
        ("{}/newer", "doesn't state format version 1"),
    ],
)
def test_a_wrong_place_stops_the_start(colours, tmp_path, monkeypatch, place, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "newer").mkdir()
    (marker := tmp_path / "newer/pixrelay-recording.json").write_text('{"format_version": 2}')

    async def start():
        async with serving(colours, record=place.format(tmp_path)):
            pass

    with pytest.raises(StartupError, match=f"^--record: .*{message}"):
        asyncio.run(start())
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "newer"]
    assert marker.read_text() == '{"format_version": 2}'


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"record_below": 0.5}, "--record-below needs --record"),
        ({"record_share": 1}, "--record-share needs --record"),
        ({"record": "x", "record_share": float("nan")}, "expected a number from 0 to 1"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        PredictorSettings(**settings)
