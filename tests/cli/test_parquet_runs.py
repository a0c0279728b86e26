"""`predict --output DIR/` gives each file one row, from one model, however it is stopped."""

import asyncio
import errno
import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pixrelay.cli import throttle
from pixrelay.cli.bulk import parts
from pixrelay.cli.records import Record
from pixrelay.cli.sources import Shard
from pixrelay.errors import OverloadedError
from pixrelay.stores.folder import Folder
from tests.support.bulk import HOOK, RED, predict, started
from tests.support.requests import png
from tests.support.services import wait_until

# The command writes a part after every third row, and is killed while it writes the third part.
DIES = """
import os, sys
from pixrelay.cli import main
from pixrelay.cli.bulk import parts
parts._MOST_ROWS, parts._FIRST_SECONDS, link = 3, 1000, os.link
os.link = lambda a, b: os.kill(os.getpid(), 9) if b.name.endswith("2.parquet") else link(a, b)
main()
"""


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/deep").mkdir(parents=True)
    for number in range(20):
        (tmp_path / f"photos/deep/{number:02}.png").write_bytes(RED)
    return tmp_path / "photos"


def flags(repository, name, output="out/"):
    return "--url", repository.transformer.url, "--model", name, "--output", output


def rows(folder="out"):
    found = pq.read_table(folder).to_pylist()
    assert max(Counter(row["path"] for row in found).values()) == 1
    return {row.pop("path"): row for row in found}


def test_every_file_is_a_row_with_its_own_answer_or_error(live_repository, photos):
    (photos / "blue, é.png").write_bytes(png("blue", (8, 8)))
    (photos / "cut.png").write_bytes(RED[:40])
    (photos / "notes.txt").write_text("private")
    (photos / "gone").symlink_to("nowhere")
    (photos / os.fsdecode(b"\xff.png")).write_bytes(RED)
    command = flags(live_repository, live_repository.add("classification"), "photos/out/")
    done = predict("photos", "photos/deep/00.png", *command, "--top-k", 2)
    assert done.exit_code == 0, done.output
    assert pq.read_table("photos/out").schema == pa.schema(
        dict.fromkeys(["path", "prediction", "error", "model_version"], pa.string())
    )
    found = rows("photos/out")
    failed = {path for path, row in found.items() if row["error"] and not row["prediction"]}
    assert failed == {"photos/cut.png", "photos/notes.txt", "photos/gone"}
    answers = {path: json.loads(found[path]["prediction"]) for path in found.keys() - failed}
    assert Counter((top["label"], 1 + len(rest)) for top, *rest in answers.values()) == {
        ("red", 2): 21,
        ("blue", 2): 1,
    }
    assert answers["photos/blue, é.png"][0]["label"] == "blue"
    assert {row["model_version"] for row in found.values()} == {"1"}
    again = predict("./photos/", *command, "--top-k", 2)
    assert "0 answered by version 1, 0 failed, 25 done before" in again.output
    assert rows("photos/out") == found


def test_a_killed_run_goes_on_with_its_version_among_other_files(live_repository, photos):
    command = "photos", *flags(live_repository, name := live_repository.add())
    with started(photos.parent, "predict", *command, program=DIES) as killed:
        pass
    assert killed.returncode == -signal.SIGKILL, killed.err
    before = {file: file.read_bytes() for file in photos.parent.glob("out/*.parquet")}
    finished = rows()
    assert len(finished) == 6
    untouched = {f"photos/deep/{number:02}.png" for number in range(20)} - finished.keys()
    for path in (min(finished), removed := min(untouched)):
        (photos.parent / path).unlink()
    for added in ("0.png", "deep/05a.png", "z.png"):
        (photos / added).write_bytes(RED)
    live_repository.configure(name, "traffic: {1: 0, 2: 100}")
    assert "16 answered by version 1, 0 failed, 5 done before" in predict(*command).output
    found = rows()
    assert (len(found), removed in found) == (22, False)
    assert [*found.values()] == [{"embedding": [1, 0, 0], "error": None, "model_version": "1"}] * 22
    assert {file: file.read_bytes() for file in before} == before


def test_sigterm_keeps_what_was_answered(live_repository, photos):
    (hook := photos.parent / "hook.py").write_text(HOOK.format(held=str(held := photos / ".held")))
    name = live_repository.add(config=f"traffic: {{1: 100}}\npreprocess: {hook}")
    (photos.parent / "last.png").write_bytes(RED + b"hold")
    command = "predict", "photos", "last.png", *flags(live_repository, name), "--concurrency", 1
    try:
        with started(photos.parent, *command) as done:
            wait_until(held.exists, "the last photo", 30)
            done.terminate()
    finally:
        held.unlink(missing_ok=True)
    assert (done.returncode, "run the command again" in done.err) == (143, True)
    assert len(rows()) >= 19 and "last.png" not in rows()  # It may have overtaken one.


def test_shards_divide_the_files_and_agree_on_the_model(live_repository, photos):
    command = "photos", *flags(live_repository, name := live_repository.add())
    counts = []
    for shard in range(3):
        assert predict(*command, "--shard", f"{shard}/3").exit_code == 0
        counts.append(len(rows()))
        live_repository.configure(name, "traffic: {1: 0, 2: 100}")
    assert 0 < counts[0] < counts[1] < counts[2] == 20
    assert {row["model_version"] for row in rows().values()} == {"1"}


def test_another_run_is_refused_and_changes_nothing(live_repository, photos):
    name = live_repository.add("classification", "traffic: {1: 100, 2: 0}")
    command = *flags(live_repository, name), "--url", live_repository.predictor.url
    assert predict("photos", *command).exit_code == 0
    (photos / "new.png").write_bytes(RED)

    def refusal(*more, place="photos"):
        done = predict(place, *command, *more)
        assert (done.exit_code != 0, len(rows())) == (True, 20)
        return done.output + str(done.exception)

    assert "--shard I/1, not I/2" in refusal("--shard", "0/2")
    assert "the options {}, not {'top_k': 1}" in refusal("--top-k", 1)
    assert "the name photos for the folder /" in refusal(place=photos)
    assert f"now has {name} version 2" in refusal("--model-version", 2)
    assert "now has unused" in refusal("--model", "unused")
    assert "no file or folder at typo" in refusal(place="typo")
    assert "holds other files" in refusal("--output", "photos/")
    assert "final slash" in refusal("--output", "out")
    assert "from 0 to N - 1" in refusal("--shard", "3/3")
    assert "candidate_labels" in refusal("--candidate-label", "a", "--output", "other/")
    live_repository.overwrite(name, "classification")
    assert f"now has {name} version 1" in refusal()
    live_repository.configure(name, "traffic: {2: 100}")
    assert "now has no such model" in refusal()
    manifest = photos.parent / "out/_pixrelay.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    assert "has format version 2" in refusal()


def test_a_timeout_is_no_row_and_the_next_run_tries_again(live_repository, photos):
    (slow := photos.parent / "slow").touch()
    (hook := photos.parent / "hook.py").write_text(
        "import os, pixrelay\n"
        "class Preprocess:\n"
        "    def preprocess(self, body, state, collect):\n"
        f"        if body.endswith(b'slow') and os.path.exists({str(slow)!r}):\n"
        "            raise pixrelay.DeadlineError('too slow')\n"
        "        return body\n"
    )
    (photos / "slow.png").write_bytes(RED + b"slow")
    name = live_repository.add(config=f"traffic: {{1: 100}}\npreprocess: {hook}")
    done = predict("photos", *flags(live_repository, name))
    assert (done.exit_code, "1 files or folders got no row" in done.output) == (1, True)
    slow.unlink()
    assert predict("photos", *flags(live_repository, name)).exit_code == 0
    assert [row["embedding"] for row in rows().values()] == [[1, 0, 0]] * 21


def test_a_500_is_a_row_only_if_it_is_the_files_own_fault(live_repository, photos):
    (down := photos.parent / "down").touch()
    (hook := photos.parent / "hook.py").write_text(
        "import os, pixrelay\n"
        "class Preprocess:\n"
        "    failures = {b'once': 1, b'ever': 1000}\n"
        "    def preprocess(self, body, state, collect):\n"
        "        left = self.failures[body[-4:]] = self.failures.get(body[-4:], 0) - 1\n"
        f"        if left >= 0 or os.path.exists({str(down)!r}):\n"
        "            raise pixrelay.ModelError('out of order')\n"
        "        return body\n"
    )
    name = live_repository.add(config=f"traffic: {{1: 100}}\npreprocess: {hook}")
    done = predict("photos", *flags(live_repository, name), "--timeout", 1)
    assert (done.exit_code, [*photos.parent.glob("out/*.parquet")]) == (1, []), done.output
    down.unlink()
    for ending in ("once", "ever"):
        (photos / f"{ending}.png").write_bytes(RED + ending.encode())
    assert predict("photos", *flags(live_repository, name)).exit_code == 0
    failed = {path: row["error"] for path, row in rows().items() if row["error"]}
    assert (len(rows()), failed) == (22, {"photos/ever.png": "out of order"})


@pytest.mark.parametrize("call", ["scandir", "stat"])
def test_no_shard_is_done_while_a_folder_cannot_be_read(live_repository, photos, monkeypatch, call):
    def stale(path, *args, real=getattr(os, call), **keywords):  # noqa: B008
        if str(path) == "photos/deep":
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, *args, **keywords)

    def statuses():
        return [predict(*command, "--shard", f"{shard}/2").exit_code for shard in (0, 1)]

    command = "photos", *flags(live_repository, live_repository.add())
    with monkeypatch.context() as patch:
        patch.setattr(os, call, stale)
        assert statuses() == [1, 1]
    assert (statuses(), len(rows())) == ([0, 0], 20)


def test_a_folders_name_need_not_be_utf8(live_repository, photos):
    odd = photos.rename(os.fsdecode(b"caf\xe9\n"))
    command = odd, *flags(live_repository, live_repository.add())
    assert "20 answered" in predict(*command).output
    assert "0 failed, 20 done before" in predict(*command).output
    assert min(rows()) == "caf\\udce9\n/deep/00.png"


def test_processes_that_run_one_shard_at_once_repeat_no_row(tmp_path):
    together = threading.Barrier(3)

    def write(step):
        (own := parts.Parts(Folder(tmp_path), Shard(), "embedding")).load()
        together.wait()
        for number in range(60):
            own.add(Record(str(number), [number]))
            if number % step == 0:
                own.write(own.take())
        own.write(own.take())

    with ThreadPoolExecutor(3) as pool:
        [*pool.map(write, (3, 7, 11))]
    found = {path: row["embedding"] for path, row in rows(tmp_path).items()}
    assert found == {str(number): [number] for number in range(60)}


def test_a_damaged_part_is_named_and_made_again_once_deleted(live_repository, photos):
    command = "photos", *flags(live_repository, live_repository.add())
    predict(*command)
    (part := min(photos.parent.glob("out/*.parquet"))).write_bytes(b"PAR1 cut short")
    assert f"{part.name} is damaged" in str(predict(*command).exception)
    part.unlink()
    assert (predict(*command).exit_code, len(rows())) == (0, 20)


def test_a_run_leaves_half_of_a_full_server_free_and_then_speeds_up_again(monkeypatch):
    """The server takes eight requests at a time. Time passes only when the test says so."""
    clock, busy, seen = [0], [0], []
    monkeypatch.setattr(throttle, "monotonic", lambda: clock[0])

    async def serve(capacity):
        if busy[0] >= capacity:
            await asyncio.sleep(0)
            raise OverloadedError
        busy[0] += 1
        seen.append(busy[0])
        for _ in range(5):
            await asyncio.sleep(0)
        busy[0] -= 1

    async def send(gate, capacity, seconds):
        async with gate:
            clock[0] += seconds
            await asyncio.gather(gate.watching(lambda: serve(capacity)), return_exceptions=True)

    async def main():
        gate = throttle.Throttle(32)
        await asyncio.gather(*(send(gate, 8, 0) for _ in range(200)))
        assert (max(seen), max(seen[8:])) == (8, 4)
        await asyncio.gather(*(send(gate, 100, 1) for _ in range(600)))
        assert max(seen) == 32

    asyncio.run(main())
