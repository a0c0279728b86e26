"""The short cut for base64 images gives what the JSON parser gives, or stands aside."""

import json
import random

import pytest

from pixrelay import TensorSpec
from pixrelay.errors import PixrelayError
from pixrelay.protocol import v1

BARE, WRAPPED = {"b64": "/+8A"}, {"image": {"b64": "/+8A"}}
DOCUMENTS = [{"instances": i} for i in ([BARE], [WRAPPED], [BARE, BARE], [WRAPPED, BARE, WRAPPED])]
IMAGE = TensorSpec("FP32", [-1, 3, 8, 8], name="x")


def outcome(read, body, specs):
    try:
        return {name: array.tolist() for name, array in read(body, specs)[0].items()}
    except PixrelayError as error:
        return str(error)


def parsed(body, specs):
    return v1._from_envelope(v1._loads(body, specs), specs)


@pytest.mark.parametrize("document", DOCUMENTS)
@pytest.mark.parametrize("style", [{}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_the_usual_spellings_take_the_short_cut(document, style):
    images = v1._plain_images(json.dumps(document, **style).encode())
    assert images == [b"\xff\xef\0"] * len(document["instances"])


@pytest.mark.parametrize("specs", [(), (IMAGE,), (TensorSpec("BYTES", [-1], name="image"), IMAGE)])
def test_a_changed_body_fares_as_it_does_with_the_parser(specs):
    chance, taken = random.Random(0), 0
    words = [*(bytes([c]) for c in b'{}[]":,\\ \n\f=A/\xff\0'), b"", b"b64", b"\\/", b'"b64":{']
    for _ in range(3000):
        body = bytearray(json.dumps(chance.choice(DOCUMENTS)).encode())
        at = chance.randrange(len(body) + 1)
        body[at : at + chance.choice([0, 1, 1, 5])] = chance.choice(words)
        body = bytes(body)
        taken += v1._plain_images(body) is not None
        assert outcome(v1.decode_request, body, specs) == outcome(parsed, body, specs), body
    assert 100 < taken < 2900
