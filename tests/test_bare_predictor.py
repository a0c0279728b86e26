"""The transformer before a hand-written v1 server, which has no route but :predict."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.services import running


class Bare(BaseHTTPRequestHandler):
    predictions = None

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if self.path != "/v1/models/bare:predict":
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"predictions": self.predictions}).encode())


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    labels = tmp_path_factory.mktemp("bare") / "labels.txt"
    labels.write_text("ant\nbee\ncat\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Bare) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hop = ("--predictor-host", f"127.0.0.1:{server.server_port}", "--predictor-protocol", "v1")
        with running("transformer", *hop, "--model-name", "bare", "--labels", labels) as service:
            yield service
        server.shutdown()


@pytest.fixture
def relay(transformer, coffee):
    def relay(predictions):
        Bare.predictions = predictions
        return transformer.http.post("/v1/models/bare:predict", content=coffee)

    return relay


def test_its_rows_get_the_users_labels(relay):
    assert relay([[1, 3, 2]]).json()["predictions"][0][0]["label"] == "bee"


@pytest.mark.parametrize("rows", [[[0, 1, 3, 2]], [[1, 3]], [[1, 3, 2], [1, 3, 2]]])
def test_scores_that_do_not_fit_the_labels_are_never_named(relay, rows):
    reply = relay(rows)
    assert reply.status_code == 500
    assert "there are 3 labels" in reply.json()["error"]


def test_a_lone_number_keeps_every_digit(relay):
    assert relay([1234567.891]).json() == {"predictions": [1234567.891]}
