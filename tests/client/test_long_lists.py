"""A list that no one request could carry."""

import pytest

import pixrelay
from tests.support.colours import PRIMARIES
from tests.support.services import HOPS, running
from tests.support.theatre import pictures

IMAGES = pictures(PRIMARIES.values())


@pytest.fixture(scope="module")
def server(colours):
    limits = "--max-images", 20, "--max-body-bytes", 100_000
    with running("predictor", "--model", colours, *limits) as service:
        yield service


@pytest.fixture(params=HOPS)
def client(request, server):
    url = server.grpc_host if request.param == "grpc-v2" else server.url
    with pixrelay.Client(url, protocol=request.param) as connected:
        yield connected


@pytest.mark.parametrize(("times", "size"), [(100, 0), (3, 30_000), (0, 0)])
def test_every_image_is_answered_in_order(client, times, size):
    answers = client.predict([image.ljust(size, b"\0") for image in IMAGES] * times)
    assert [best["label"] for best, *_ in answers] == [*PRIMARIES] * times


@pytest.mark.parametrize("bad", [b"<html>", "absent.png"])
def test_an_error_has_its_index_in_the_whole_list(client, bad):
    with pytest.raises(pixrelay.BadInputError, match=r"^instances\[93\]: "):
        client.predict([*IMAGES * 31, bad, *IMAGES])


def test_one_image_may_still_be_too_large(client):
    with pytest.raises(pixrelay.LimitError, match="--max-body-bytes"):
        client.predict([*IMAGES, IMAGES[0].ljust(110_000, b"\0")])
