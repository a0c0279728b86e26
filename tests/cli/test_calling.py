"""`pixrelay predict` and `pixrelay bench`."""

import csv
import io
import json
import os
import pty
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from pixrelay.cli.optimize import optimize
from tests.support.requests import png
from tests.support.services import PIXRELAY, environment, run, running

ESCAPE = "\x1b]0;title\x07[red].png"
NOT_UTF8 = os.fsdecode(b"caf\xe9.png")
PHOTOS = {
    "=1+1.png": "red",
    'a, "b" é.png': "blue",
    "deep/er/no-suffix": "yellow",
    "two\nlines.png": "cyan",
    ESCAPE: "white",
    NOT_UTF8: "black",
}
FAULTS = {
    "corrupt.jpg": "truncated",
    "empty.jpg": "is empty",
    "notes.txt": "not an image",
    "pipe": "not a file",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, coffee):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "deep/er").mkdir(parents=True)
    for name, colour in PHOTOS.items():
        (folder / name).write_bytes(png(colour))
    (folder / "corrupt.jpg").write_bytes(coffee[:5000])
    (folder / "empty.jpg").touch()
    (folder / "notes.txt").write_text("to do")
    (folder / ".DS_Store").write_text("")
    (folder / "deep/loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    return folder


@pytest.fixture(scope="module")
def hooked():
    with running("predictor", "--preprocess", "tests/client/hook.py", "--api-key", "k") as service:
        yield service


def predict(folder, service, *args, **options):
    command = [*PIXRELAY, "predict", "--url", service.url, *args]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = environment({"PIXRELAY_API_KEY": "k", "TERM": "xterm"})
    return subprocess.run(command, cwd=folder, env=env, text=True, timeout=120, **options)


def test_every_file_gets_one_record_in_order(folder, tiny_fronts):
    done = predict(folder, tiny_fronts["grpc-v2"], ".", "gone.jpg", "--format", "jsonl")
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record["path"] for record in records] == [*sorted(PHOTOS | FAULTS), "gone.jpg"]
    for record in records:
        if record["path"] in PHOTOS:
            assert record["prediction"][0]["label"] == PHOTOS[record["path"]]
        else:
            assert FAULTS.get(record["path"], "No such file") in record["error"]
    assert (done.returncode, done.stderr) == (1, "6 answered, 5 failed, 1 hidden and skipped\n")


def test_csv_cells_stay_text(folder, tiny_fronts):
    done = predict(folder, tiny_fronts["v2"], ".", "--format", "csv", "--top-k", "2")
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(done.stdout))}
    assert len(rows) == len(PHOTOS | FAULTS)
    assert (rows["'=1+1.png"]["label"], rows['a, "b" é.png']["label"]) == ("red", "blue")
    assert float(rows["'=1+1.png"]["score"]) > float(rows["'=1+1.png"]["score_2"]) > 0
    assert (rows["notes.txt"]["label"], rows["notes.txt"]["error"][:12]) == ("", "not an image")
    assert "\x1b" not in done.stdout


def test_no_formula_follows_a_semicolon_in_csv(tmp_path, tiny_fronts):
    (tmp_path / "a;=1+1").write_bytes(png("red"))
    done = predict(tmp_path, tiny_fronts["predictor"], ".", "--format", "csv")
    assert done.stdout.splitlines()[1].startswith("a;'=1+1,red,")


def test_a_terminal_gets_a_bar_and_no_escape_from_a_name(folder, tiny_fronts):
    ours, theirs = pty.openpty()
    done = predict(folder, tiny_fronts["v2"], ESCAPE, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
    assert done.returncode == 0
    assert b"1/1" in screen
    assert rb"\x1b]0;title\x07[red].png  " in screen
    assert b"% white" in screen
    assert b"\x1b]" not in screen


def test_a_full_server_is_waited_for(tmp_path, hooked):
    for number in range(20):
        (tmp_path / f"{number:02}").write_text(f"full {number}")
    done = predict(tmp_path, hooked, ".", "--format", "csv", "--concurrency", "2")
    answers = [row["prediction"] for row in csv.DictReader(io.StringIO(done.stdout))]
    assert (done.returncode, answers) == (0, [str(number) for number in range(20)])


def test_a_server_that_stays_away_ends_the_run_in_one_line(tmp_path, hooked):
    (tmp_path / "a").write_text('say "fine"')
    for number in range(50):
        (tmp_path / f"b{number}").write_text("raise UnavailableError")
    done = predict(tmp_path, hooked, ".", "--timeout", "2")
    assert (done.returncode, done.stdout.split()) == (1, ["a", '"fine"'])
    assert done.stderr.startswith("pixrelay: stopped after 1 of 51: ")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("command", ["predict", "bench"])
def test_an_absent_server_or_key_gets_one_line(command, hooked):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for url, words in ((absent, f"nothing answers at {absent}"), (hooked.url, "no API key")):
            done = run(command, "examples/coffee.jpg", "--url", url)
            assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
            assert words in done.stderr


def test_bench_reports_what_the_server_did(tmp_path, hooked):
    (tmp_path / "slow").write_text("sleep 0.05")
    options = ("--url", hooked.grpc_host, "--protocol", "grpc-v2", "--api-key", "k")
    done = run(
        "bench", tmp_path / "slow", *options, "--duration", 0.5, "--concurrency", 2, "--format=json"
    )
    figures = json.loads(done.stdout)
    assert (done.returncode, figures["model"], figures["failed"]) == (0, "hook", {})
    # Bounds that hold however slow the machine is: each request sleeps for 50 ms.
    latency = figures["latency_ms"]
    assert 50 <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert 0 < figures["images_per_second"] <= 40
    rate = figures["answered"] / figures["seconds"]
    assert figures["images_per_second"] == pytest.approx(rate, rel=0.01, abs=0.01)


def test_bench_counts_no_refusal_as_an_answer(tmp_path, hooked):
    (tmp_path / "full").write_text("raise OverloadedError")
    done = run("bench", tmp_path / "full", "--url", hooked.url, "--api-key=k", "--duration", 0.2)
    assert done.returncode == 1
    assert "0.0 images/s" in done.stdout
    assert "with status 429" in done.stdout


def test_optimize_speaks_of_one_model_and_takes_only_a_number_as_its_gate():
    shown = CliRunner().invoke(optimize, ["--help"]).output
    assert ("--model-name" in shown, "transformer" in shown, "repeatable" in shown) == (
        True,
        False,
        False,
    )
    assert "from 0 to 1" in CliRunner().invoke(optimize, ["--min-agreement=nan"]).output


def test_help_imports_nothing_heavy():
    code = """if True:
        import sys
        from pixrelay.cli import pixrelay
        for command in ["", *pixrelay.list_commands(None)]:
            pixrelay([*command.split(), "--help"], standalone_mode=False)
        heavy = {"asyncio", "numpy", "torch", "grpc", "aiohttp", "fastapi", "pydantic", "rich"}
        sys.exit(", ".join(heavy & set(sys.modules)) or None)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("Usage:")) == (0, "", 9)
