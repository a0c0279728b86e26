"""The client before a server that is not pixrelay."""

import json

import pytest
from click.testing import CliRunner

import pixrelay
from pixrelay.cli.predict import predict
from tests.interop.test_other_predictors import JsonOnly, json_only
from tests.support.requests import png

PHOTO = png("red")


class Rows(JsonOnly):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(200, {"predictions": self.server.rows})


@pytest.fixture(scope="module")
def server():
    with json_only({"/v1/models/m": {}}) as server:
        server.RequestHandlerClass, server.url = Rows, f"http://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def client(server):
    server.rows = [[0.25, 0.75]]
    with pixrelay.Client(server.url, "m", protocol="v1") as client:
        yield client


@pytest.mark.parametrize("option", [{"top_k": 1}, {"threshold": 0.5}, {"normalize": True}])
def test_an_option_that_it_would_ignore_is_refused(client, option):
    assert client.predict(PHOTO) == client.predict(PHOTO, normalize=False) == [0.25, 0.75]
    with pytest.raises(pixrelay.BadInputError, match=f"^{min(option)}: the server is not pixrelay"):
        client.predict(PHOTO, **option)


@pytest.mark.parametrize("rows", [[0.25, 0.75], [[1, 2, 3, 4], [5, 6, 7, 8]]])
def test_one_image_gets_every_row(server, client, rows):
    server.rows = rows
    assert client.predict(PHOTO) == rows


def test_the_command_sends_it_no_default_top_k(server, client, tmp_path):
    (photo := tmp_path / "red.png").write_bytes(PHOTO)
    flags = "--url", server.url, "--model=m", "--protocol=v1", "--format=jsonl"
    done = CliRunner().invoke(predict, [str(photo), *flags])
    assert json.loads(done.stdout)["prediction"] == [0.25, 0.75]
