"""A run over many files mixes no models, and loses neither its answers nor the user's files."""

import csv
import io
import json
import resource
import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

import pixrelay
from tests.support.bulk import HOOK, RED, paused_after_two, started, write_model
from tests.support.services import PIXRELAY, environment, run, running, wait_until

CANARY = "traffic: {1: 55, 2: 45}"


@pytest.fixture(params=["predictor", "transformer"])
def url(request, live_repository):
    return getattr(live_repository, request.param).url


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/red").mkdir(parents=True)
    for number in range(40):
        (tmp_path / f"photos/red/{number:02}.png").write_bytes(RED)
    return tmp_path / "photos"


def test_a_run_under_a_canary_keeps_to_one_version(live_repository, photos):
    name = live_repository.add("classification", CANARY)
    server = "--url", live_repository.transformer.url, "--model", name
    done = run("predict", photos, *server, "--format", "csv")
    rows = csv.DictReader(io.StringIO(done.stdout))
    assert {(row["index"], row["model_version"]) for row in rows} == {("0", "1")}
    assert done.stderr == "40 answered by version 1, 0 failed\n"
    report = run("evaluate", photos, *server).stdout
    assert f"{name}, version 1, at" in report
    assert "1.000 (top-1 accuracy)" in report


def test_a_run_keeps_its_version_when_the_traffic_moves(live_repository, url, tmp_path):
    name = live_repository.add("classification")
    with paused_after_two(tmp_path, "--url", url, "--model", name, "--format", "jsonl") as done:
        live_repository.configure(name, "traffic: {1: 0, 2: 100}")
    records = [json.loads(line) for line in done.out.splitlines()]
    assert [(r["prediction"][0]["index"], r["model_version"]) for r in records] == [(0, "1")] * 4
    assert done.returncode == 0


@pytest.mark.parametrize("change", ["other weights", "unloaded"])
def test_a_run_stops_when_its_model_is_replaced(live_repository, url, tmp_path, change):
    name = live_repository.add()
    with paused_after_two(tmp_path, "--url", url, "--model", name, "--format", "jsonl") as done:
        if change == "unloaded":
            live_repository.configure(name, "traffic: {2: 100}")
        else:
            live_repository.overwrite(name)
    assert [json.loads(line)["prediction"] for line in done.out.splitlines()] == [[1, 0, 0]] * 2
    assert (done.returncode, "model was replaced" in done.err) == (1, True)


def test_a_run_stops_when_another_predictor_takes_the_address(tmp_path):
    first, second = (write_model(tmp_path / f"m{n}", n, "embedding") for n in (0, 1))
    with ExitStack() as stack:
        old = stack.enter_context(running("predictor", "--model", first))
        with paused_after_two(tmp_path, "--url", old.url) as done:
            old.stop()
            stack.enter_context(running("predictor", "--model", second, ports=old.ports))
    assert (done.returncode, len(done.out.splitlines())) == (1, 2)
    assert "model was replaced" in done.err


def test_a_run_may_start_while_the_transformer_knows_the_old_model(live_repository, photos):
    name = live_repository.add("classification")
    live_repository.transformer.wait_for(f"/v2/models/{name}")
    live_repository.overwrite(name, "classification")
    done = run("evaluate", photos, "--url", live_repository.transformer.url, "--model", name)
    assert (done.returncode, "1.000 (top-1 accuracy)" in done.stdout) == (0, True)


def test_a_long_list_is_answered_by_one_model(live_repository, url):
    name = live_repository.add("classification", CANARY)
    reloads = [lambda: live_repository.overwrite(name, "classification")]

    class ReloadsWhenRead:
        def __fspath__(self):
            while reloads:
                reloads.pop()()
            return str(live_repository.root / name / ".red.png")

    def indexes(images):
        return [answer[0]["index"] for answer in client.predict(images)]

    (live_repository.root / name / ".red.png").write_bytes(RED)
    with pixrelay.Client(url, name) as client:
        assert indexes([RED] * 64 * 8) == [0] * 64 * 8
        assert indexes([*[RED] * 64, ReloadsWhenRead()]) == [2] * 65
        assert {client.predict(RED)[0]["index"] for _ in range(40)} == {2, 1}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_vectors_that_were_answered(live_repository, tmp_path, number):
    server = "--url", live_repository.predictor.url, "--model", live_repository.add()
    with paused_after_two(tmp_path, *server, "--output", "v.npy") as done:
        done.send_signal(number)
    assert np.load(tmp_path / "v.npy").tolist() == [[1, 0, 0]] * 2
    assert (tmp_path / "v.txt").read_text() == "a\nb\n"
    assert (done.returncode, "stopped after 2 of 4" in done.err) == (128 + number, True)
    assert "a partial result of 2 x 3 numbers from version 1" in done.out


def test_a_dead_server_keeps_the_vectors_that_were_answered(tmp_path):
    with running("predictor", "--model", write_model(tmp_path / "m", 0, "embedding")) as server:
        flags = "--url", server.url, "--output", "v.npy", "--timeout", 2
        with paused_after_two(tmp_path, *flags) as done:
            server.process.kill()
            server.process.wait()
    assert (done.returncode, np.load(tmp_path / "v.npy").shape) == (1, (2, 3))


def test_a_frozen_server_ends_the_run(live_repository, photos):
    server = live_repository.predictor
    flags = "--url", server.url, "--model", live_repository.add(), "--timeout", 2
    try:
        with paused_after_two(photos.parent, *flags, photos) as done:
            server.process.send_signal(signal.SIGSTOP)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert done.returncode == 1
    assert "stopped after 3 of 44: no answer within 2 s" in done.err


@pytest.mark.parametrize(("ending", "status"), [(b"hold", 143), (b"gone", 1)])
def test_a_partial_evaluation_is_reported_and_passes_no_gate(
    live_repository, photos, ending, status
):
    (hook := photos.parent / "hook.py").write_text(HOOK.format(held=str(held := photos / ".held")))
    name = live_repository.add("classification", f"preprocess: {hook}")
    (photos / "red/99.png").write_bytes(RED + ending)
    url = f"{live_repository.predictor.url}/v2/models/{name}"
    flags = "--url", url, "--against", url, "--min-agreement", 0.5, "--format", "json"
    timeout = 60 if ending == b"hold" else 2
    try:
        with started(
            photos, "evaluate", ".", *flags, "--concurrency=1", "--timeout", timeout
        ) as done:
            if ending == b"hold":
                wait_until(held.exists, "the last photo")
                done.terminate()
    finally:
        held.unlink(missing_ok=True)
    report = json.loads(done.out)
    assert report["figures"][0]["low"] > 0.5
    assert (report["partial"], report["verdict"], done.returncode) == (True, "undecided", status)
    assert f"stopped after {report['answered']} of 41" in done.err


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def on_a_full_disk(size, *args):
    """Runs a command whose files can't grow beyond `size` bytes."""
    return subprocess.run(
        [*PIXRELAY, *map(str, args)],
        env=environment({"PYTHONDONTWRITEBYTECODE": 1}),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )


def test_only_a_whole_result_replaces_the_earlier_vectors(live_repository, photos):
    folder, output = photos.parent, photos.parent / "v.npy"
    flags = "--url", live_repository.predictor.url, "--model", live_repository.add()
    flags += "--output", output
    assert run("predict", photos / "red/00.png", *flags).returncode == 0
    output.chmod(0o600)
    before = contents(folder)
    done = on_a_full_disk(1000, "predict", photos, *flags)  # The vectors fit, and the list doesn't.
    assert (done.returncode, "can't write" in done.stderr, contents(folder)) == (1, True, before)

    with paused_after_two(photos, *flags) as done:
        done.terminate()
    assert before.items() < contents(folder).items()
    assert (len(np.load(folder / "v.1.npy")), "v.1.npy" in done.out) == (2, True)

    assert run("predict", photos / "red", *flags).returncode == 0
    assert (len(np.load(output)), output.stat().st_mode & 0o777) == (40, 0o600)


@pytest.mark.parametrize(("text", "rows"), [("a.png\n", 0), ("a.png\n", 2), ("cat\ndog\n", 2)])
def test_the_users_own_list_is_never_replaced(live_repository, photos, text, rows):
    (photos / "train.txt").write_text(text)
    if rows:
        np.save(photos / "train.npy", np.zeros((rows, 3), np.float32))
    before = contents(photos)
    flags = "--url", live_repository.predictor.url, "--model", "unused"
    done = run("predict", photos / "red", *flags, "--output", photos / "train.npy")
    assert (done.returncode, "would replace" in done.stderr, contents(photos)) == (1, True, before)


def test_a_drawing_replaces_only_a_drawing_and_only_whole(live_repository, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "class Preprocess:\n def postprocess(self, *_): return []  # No box is found."
    )
    name = live_repository.add("classification", f"preprocess: {hook}")
    (tmp_path / "a.png").write_bytes(RED)
    flags = "--url", live_repository.predictor.url, "--model", name, "--draw", tmp_path
    command = "predict", tmp_path / "a.png", *flags
    assert [run(*command).returncode for _ in range(2)] == [0, 0]
    before = contents(tmp_path)
    assert (on_a_full_disk(20, *command).returncode, contents(tmp_path)) == (1, before)
    (mask := tmp_path / "a.png.png").write_bytes(RED)
    assert ("would replace" in run(*command).stderr, mask.read_bytes()) == (True, RED)
