import numpy as np
import pytest
from faster_coco_eval import mask as coco
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pixrelay.imaging.run_lengths import Window, decode, encode, overlap

SIDES = st.integers(1, 12)
CORNERS = st.integers(-4, 12)
# By default, an example fails if it takes 0.2 s, as any may on a busy machine.
untimed = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])


@untimed
@given(arrays(bool, st.tuples(SIDES, SIDES)), CORNERS, CORNERS, SIDES, SIDES, st.integers(1, 40))
def test_a_window_is_written_as_coco_writes_the_whole_mask(pixels, left, top, width, height, zoom):
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    left, top, width, height = (zoom * each for each in (left, top, width, height))
    spare = 12 * zoom
    canvas = np.zeros((3 * spare, 3 * spare), np.uint8)
    canvas[spare + top :, spare + left :][: len(pixels), : pixels.shape[1]] = pixels
    whole = canvas[spare : spare + height, spare : spare + width]

    mask = encode(Window(pixels, left, top), (width, height))

    expected = coco.encode(np.asfortranarray(whole))
    assert mask == {"size": [height, width], "counts": expected["counts"].decode()}
    window = decode(mask)
    rows, columns = np.nonzero(whole)
    if not len(rows):
        assert window.pixels.size == 0
        assert encode(window, (width, height)) == mask
        return
    assert (window.left, window.top) == (columns.min(), rows.min())
    tight = whole[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    np.testing.assert_array_equal(window.pixels, tight)


@untimed
@given(arrays(bool, (2, 5, 7)))
def test_the_overlap_is_that_of_the_pixels(pair):
    one, other = pair
    expected = (one & other).sum() / pair.any(0).sum() if pair.any() else 1
    assert overlap(*(encode(Window(each), (7, 5)) for each in pair)) == pytest.approx(expected)


def test_a_photo_too_large_to_hold_costs_only_its_window():
    window = Window(np.eye(3, dtype=bool), 900_000, 800_000)
    pixels, *corner = decode(encode(window, (1_000_000, 1_000_000)))
    assert (pixels.tolist(), corner) == (window.pixels.tolist(), [900_000, 800_000])


@pytest.mark.parametrize("counts", ["", "5", "4P", "2 2", "é", "5O", "o" * 20 + "0"])
def test_malformed_counts_are_refused(counts):
    with pytest.raises(ValueError, match="a mask's"):
        decode({"size": [2, 2], "counts": counts})
