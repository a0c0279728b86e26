"""`pixrelay check` says what `serve` would do."""

import re
import socket

import pytest

from tests.support.marks import large
from tests.support.requests import ok, png
from tests.support.services import run
from tests.torchserve.archives import by_hand

pytestmark = pytest.mark.warm_starts


def test_it_prints_each_decision_and_the_answers(tiny_folder, tiny_fronts, tmp_path):
    (photo := tmp_path / "red\x1b.png").write_bytes(png("red"))
    (broken := tmp_path / "notes.txt").write_text("no image")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--http-port", taken.getsockname()[1], "--api-key", "k", "--task", "classification"
        flags += "--record", tmp_path / "kept", "--record-share", 1
        done = run("check", "--model", tiny_folder, *flags, photo, broken)
    assert (done.returncode, done.stderr) == (0, "")
    assert [each.name for each in tmp_path.glob("kept/*")] == ["pixrelay-recording.json"]
    (best, *_) = ok(tiny_fronts["v1"].http.post("/serve/tiny", content=png("red")))
    expected = [
        "tiny",
        r"  engine: openvino on cpu \(an optimized folder; --engine changes it\)",
        r"  recipe: size \[224, 224\], mode crop, .*\(the optimized folder; --recipe changes it\)",
        r"  task: classification \(--task\)",
        r"  scores: softmax \(the default; --scores changes it\)",
        r"  labels: 'red', 'green', 'blue' and 5 more .*",
        rf"  .*red\\x1b.png: red {best['score']:.4f}, .*",
        r"  .*notes.txt: error 400: .*not an image.*",
    ]
    for pattern, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert re.fullmatch(pattern, line)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--labels", "examples/coffee.jpg"], {}),
        large(["--tls-cert", "README.md", "--tls-key", "README.md"], {}),
        large(["--forward-header", "host"], {}),
        (["--preprocess", "README.md"], {}),
        large(["--record", "README.md/photos"], {}),
        large(["--weights-key", "ema"], {}),
        ([], {"STORAGE_URI": "ftp://127.0.0.1/fraud", "PIXRELAY_MODEL": ""}),
    ],
)
def test_it_fails_as_serve_does(tiny_folder, flags, env):
    env = {"PIXRELAY_MODEL": tiny_folder, "PIXRELAY_HTTP_PORT": 0, "PIXRELAY_GRPC_PORT": 0, **env}
    checked, served = (run(command, *flags, env=env) for command in ("check", "serve"))
    assert checked.returncode == served.returncode == 1
    assert checked.stderr.splitlines()[-1] in served.stderr


def test_a_hook_before_an_archive_in_kserves_layout(tmp_path):
    (tmp_path / "model-store").mkdir()
    code = "def handle(rows, context): return rows and [sum(row['data']) for row in rows]"
    by_hand(tmp_path / "model-store/adds.mar", {"h.py": code})
    (hook := tmp_path / "hook.py").write_text(
        "class Preprocess:\n def preprocess(self, body, state, collect): return [[1, 2]]"
    )
    done = run("check", "--preprocess", hook, "examples/coffee.jpg", env={"STORAGE_URI": tmp_path})
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(
        r"adds\n  engine: torchserve_handler on cpu .*\n.*coffee.jpg: 3\n", done.stdout
    )
