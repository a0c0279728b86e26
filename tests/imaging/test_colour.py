import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.imaging import pictures
from tests.imaging.pictures import HEIC, encode, error, levels, photo, png, png_chunk, quadrants

GREY = np.asarray(photo().convert("L"))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
ADOBE_RGB = pictures.adobe_rgb_profile()


def in_srgb(image, profile):
    return ImageCms.profileToProfile(image, io.BytesIO(profile), SRGB, outputMode="RGB")


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *[("1", name) for name in ("PNG", "BMP", "TIFF")],
        *[("L", name) for name in ("PNG", "BMP", "TIFF", "GIF", "JPEG", "AVIF")],
        *[("P", name) for name in ("PNG", "BMP", "TIFF", "GIF")],
        *[("CMYK", name) for name in ("JPEG", "TIFF")],
        ("YCbCr", "TIFF"),
    ],
)
def test_true_colours_in_each_mode(mode, name):
    image = photo().convert(mode)
    options = {"quality": 100} if name in ("JPEG", "AVIF") else {}
    if mode == "YCbCr":
        options["compression"] = "tiff_lzw"
    data = encode(image, name, **options)
    assert error(levels(data), image.convert("RGB")) < 1
    assert error(levels(data, channels="L")[..., 0], image.convert("RGB").convert("L")) < 1


def test_ycck():
    # The Adobe segment's last byte says that the same samples are YCCK, not CMYK.
    data = bytearray(encode(photo().convert("CMYK"), "JPEG"))
    data[data.index(b"Adobe") + 11] = 2
    assert error(levels(bytes(data)), Image.open(io.BytesIO(data)).convert("RGB")) < 0.1


def test_lab():
    assert error(levels(encode(photo().convert("LAB"), "TIFF")), photo()) < 2


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "<i4", 255),
        ("TIFF", "<i4", 65535),
        ("TIFF", "<i4", 2**31 - 256),
        ("TIFF", "<f4", 1),
        ("TIFF", "<f4", 255),
    ],
)
def test_deep_grey_is_scaled(name, dtype, white):
    grey = GREY.copy()
    grey[0, 0] = 255
    samples = grey / 255 * white
    data = encode(Image.fromarray((samples if white == 1 else samples.round()).astype(dtype)), name)
    assert error(levels(data), grey[..., None]) < 0.1


def test_floats_outside_any_usual_range_are_stretched():
    samples = np.array([[-1, 0.2, 1, np.nan, np.inf]], np.float32)
    data = encode(Image.fromarray(samples), "TIFF")
    assert levels(data, (1, 5))[0, :, 0].tolist() == [0, 153, 255, 0, 255]


def test_deep_grey_where_white_is_zero():
    data = encode(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF")
    photometric = struct.pack("<HHI", 262, 3, 1)
    data = data.replace(photometric + b"\1\0", photometric + b"\0\0")
    assert error(levels(data), 255 - GREY[..., None]) == 0


def test_deep_grey_heic():
    expected = quadrants().convert("L").convert("RGB")
    assert error(levels((HEIC / "deep-grey.heic").read_bytes()), expected) < 2


@pytest.mark.parametrize("background", [(255, 255, 255), (0, 90, 200)])
@pytest.mark.parametrize(
    ("mode", "name"),
    [*[("RGBA", name) for name in ("PNG", "WEBP", "AVIF", "TIFF", "HEIC")], ("LA", "PNG")],
)
def test_transparency_is_laid_on_the_background(mode, name, background):
    image = quadrants().convert(mode)
    expected = (np.asarray(image.convert("RGB"), float) + background) / 2
    image.putalpha(128)
    options = {"WEBP": {"lossless": True}, "AVIF": {"subsampling": "4:4:4"}}.get(name, {})
    data = (
        (HEIC / "half-clear.heic").read_bytes()
        if name == "HEIC"
        else encode(image, name, **options)
    )
    assert error(levels(data, background=background), expected) < 1.5


def test_premultiplied_alpha():
    data = encode(Image.new("RGBA", (4, 4), (100, 50, 0, 128)), "TIFF")
    extra_samples = struct.pack("<HHI", 338, 3, 1)
    data = data.replace(extra_samples + b"\2\0", extra_samples + b"\1\0")
    assert error(levels(data), (227, 177, 127)) < 1


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "other"),
    [
        (2, 0, b"\x60", b"\0\1", 170),
        (8, 0, b"\x10\x20", b"\0\x10", 32),
        (16, 0, b"\x20\x21\x20\x20", b"\x20\x21", 32),
        (8, 2, b"\1\2\3\4\4\4", b"\0\1\0\2\0\3", 4),
        (16, 2, b"\1\x09" * 3 + b"\x09\x09" * 3, b"\1\x09" * 3, 9),
    ],
)
def test_a_transparent_colour(bits, colour_type, row, key, other):
    data = png(2, 1, bits, colour_type, [row], png_chunk(b"tRNS", key))
    assert levels(data, (1, 2))[0].tolist() == [[255] * 3, [other] * 3]


@pytest.mark.parametrize(("name", "key", "red"), [("GIF", 0, 255), ("PNG", b"\x80", 127)])
def test_a_transparent_palette_entry(name, key, red):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 10, 20, 30])
    data = encode(image, name, transparency=key)
    assert levels(data, (1, 2))[0].tolist() == [[red] * 3, [10, 20, 30]]


def test_hidden_colours_do_not_bleed_into_a_resize():
    pixels = np.array([[(255, 0, 0, 0), (0, 0, 0, 255)]], np.uint8)
    assert error(levels(encode(Image.fromarray(pixels)), 1), 128) < 1


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIC"])
def test_a_wide_gamut_is_brought_to_srgb(name):
    if name == "HEIC":
        plain, tagged = ((HEIC / f"{n}.heic").read_bytes() for n in ("plain", "adobe-rgb"))
    else:
        plain, tagged = (encode(photo(), name, icc_profile=icc) for icc in (None, ADOBE_RGB))
    stored = Image.fromarray(levels(plain).astype(np.uint8))
    assert error(levels(tagged), stored) > 4
    assert error(levels(tagged), in_srgb(stored, ADOBE_RGB)) < 0.5


def test_a_wide_gamut_that_does_not_show_is_left_alone():
    muted = Image.blend(photo().convert("L").convert("RGB"), photo(), 0.2)
    assert error(levels(encode(muted, icc_profile=ADOBE_RGB)), muted) == 0


def test_a_profile_split_over_jpeg_segments():
    whole, split = (
        encode(photo(), "JPEG", icc_profile=icc) for icc in (ADOBE_RGB, ADOBE_RGB + bytes(150_000))
    )
    assert error(levels(split), levels(whole)) == 0


def test_a_profile_leaves_the_background_alone():
    data = encode(Image.new("RGBA", (8, 8)), icc_profile=ADOBE_RGB)
    assert error(levels(data, mode="pad", background=(200, 90, 40)), (200, 90, 40)) == 0


def test_a_linear_grey_profile():
    data = encode(Image.new("L", (8, 8), 55), "JPEG", icc_profile=pictures.grey_profile(1))
    assert error(levels(data), 128) <= 1


@pytest.mark.parametrize("name", ["JPEG", "TIFF"])
def test_a_cmyk_profile(name):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    data = encode(cyan, name, icc_profile=pictures.grey_ink_profile())
    assert np.ptp(levels(data)) <= 2
    assert levels(data).max() < 125


@pytest.mark.parametrize("name", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("mode", "profile"),
    [
        pytest.param("RGB", SRGB.tobytes(), id="sRGB"),
        pytest.param("L", pictures.grey_profile(2.2), id="gamma 2.2"),
        pytest.param("RGB", b"junk" * 100, id="junk"),
        pytest.param("RGB", ADOBE_RGB[:200], id="cut short"),
        pytest.param("RGB", pictures.grey_ink_profile(), id="for CMYK"),
        pytest.param("L", ADOBE_RGB, id="for RGB"),
    ],
)
def test_profiles_that_change_nothing(mode, profile, name):
    image = photo().convert(mode)
    assert error(levels(encode(image, name, icc_profile=profile)), levels(encode(image, name))) == 0
