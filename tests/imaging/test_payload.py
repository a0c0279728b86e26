import base64
import re

import pytest

from pixrelay.errors import BadInputError
from pixrelay.imaging.payload import decode_base64, media_type
from tests.imaging.pictures import COFFEE, HEIC, encode, levels, photo

SPELLINGS = {
    "plain": base64.b64encode,
    "line breaks": lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    "no padding": lambda data: base64.b64encode(data).rstrip(b"="),
    "URL-safe": base64.urlsafe_b64encode,
    "data URI": lambda data: b"data:image/jpeg;base64," + base64.b64encode(data) + b"\n",
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_base64(spell):
    data = COFFEE.read_bytes()
    for cut in (1, 2, 3):
        assert decode_base64(spell(data[:-cut])) == data[:-cut]
    assert (levels(spell(data)) == levels(data)).all()


@pytest.mark.parametrize("text", [b"abc$", b"abcde", b"ab==cd==", b"\xff\xd8", b"data:,abcd"])
def test_anything_else_is_not_base64(text):
    with pytest.raises(BadInputError, match="base64"):
        decode_base64(text)


@pytest.mark.parametrize("name", ["jpeg", "png", "webp", "avif", "gif", "bmp", "tiff"])
def test_sniffs_each_format(name):
    assert media_type(encode(photo(), name)) == f"image/{name}"


def test_sniffs_heif_containers_by_their_brands():
    assert media_type((HEIC / "plain.heic").read_bytes()) == "image/heic"
    assert media_type(b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif") == "image/avif"
    assert media_type(b"\0\0\0\x18ftypisom\0\0\0\0isommp41") is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html>", "not an image .starts with '<!DOCTYPE.*send JPEG, PNG, WebP"),
        (base64.b64encode(b"<!DOCTYPE html>"), "starts with '<!DOCTYPE"),
        (b"cat", "starts with 'cat'"),
        (b"BMW is a make of car, not a bitmap.\n", "not an image"),
        (b"https://example.com/cat.jpg", "never fetches"),
        (b"s3://bucket/cat.jpg", "never fetches"),
        (base64.b64encode(COFFEE.read_bytes())[:400] + b"$$", "not valid base64"),
        *[(encode(photo(), name), "not an image") for name in ("PPM", "ICO", "EPS", "PDF", "TGA")],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(BadInputError, match=message):
        levels(data)


def test_a_url_is_no_base64_either():
    with pytest.raises(BadInputError, match="never fetches"):
        decode_base64(b"http://example.com/cat.jpg")


@pytest.mark.parametrize("dropped", [rb"[\r\n]|\0.*", rb"[\r\n\0]"], ids=["curl 7", "curl 8"])
@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP"])
def test_what_curl_data_leaves_gets_a_hint(name, dropped):
    with pytest.raises(BadInputError, match="--data-binary"):
        levels(re.sub(dropped, b"", encode(photo(500, 375), name)))


def test_a_heic_that_is_cut_before_its_first_line_break_does_not_blame_curl():
    start = re.split(rb"[\r\n]", (HEIC / "plain.heic").read_bytes())[0]
    with pytest.raises(BadInputError, match="can't decode this HEIC") as caught:
        levels(start)
    assert "curl" not in str(caught.value)
