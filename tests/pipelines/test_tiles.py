"""Tiles find what one look at the whole photo misses, and their boxes are merged."""

import asyncio
import io
import random
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from pixrelay import Client
from pixrelay.errors import NoRoomError, StartupError
from pixrelay.imaging import run_lengths
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.regions import DecodedPhoto, Region
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.model.overrides import Overrides
from pixrelay.resolver import with_tiling
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.budget import Claim
from pixrelay.serving.call import Call
from pixrelay.serving.scanning import working_memory
from pixrelay.serving.servable import make_answers
from pixrelay.settings import ServerSettings
from pixrelay.tasks.detection import Detection
from pixrelay.tasks.tiles import Found, Tiling, merged, merging_memory
from tests.imaging.pictures import PREPROCESSOR, encode, exif, photo
from tests.pipelines.scenes import edges, scene, upright
from tests.server.test_instance_masks import whole_photo_masks
from tests.support.requests import b64, ok, v1_base64, v1_raw

# The red one is too small for a whole look, and the green one lies in four tiles.
OBJECTS = ("red", None, (301, 203, 305, 207)), ("green", None, (40, 50, 150, 130))
PHOTO = scene((420, 300), *OBJECTS)


def assert_finds_both(answer):
    assert sorted(box["label"] for box in answer) == ["green", "red"]
    for colour, _, drawn in OBJECTS:
        (box,) = (each for each in answer if each["label"] == colour)
        assert edges(box) == pytest.approx(drawn, abs=1.6 if colour == "red" else 4)


def test_tiles_find_a_small_object_and_merge_a_large_one(front):
    assert [box["label"] for box in v1_raw(front, "patches", PHOTO)[0]] == ["green"]
    for orientation in 1, 3, 6:
        file = scene((420, 300), *OBJECTS, orientation=orientation)
        assert_finds_both(*v1_raw(front, "patches", file, "?tile=100"))
    assert len(v1_raw(front, "patches", PHOTO, "?tile=100&top_k=1")[0]) == 1
    with Client(front.url, "patches") as client:
        assert_finds_both(client.predict(PHOTO, tile=100, overlap=0.1))


def test_a_configs_tile_is_the_default_also_in_a_pipeline(front):
    assert_finds_both(*v1_raw(front, "tiled", PHOTO))
    assert v1_raw(front, "tiled", PHOTO, "?tile=0") == v1_raw(front, "patches", PHOTO)
    for model, query in ("named-tiles", ""), ("named", "?tile=100"):
        assert_finds_both(answer := v1_raw(front, model, PHOTO, query)[0])
        assert all(box["classes"][0]["label"] == box["label"] for box in answer)
    assert sorted(v1_base64(front, "counted", [PHOTO], "?tile=100")[0]) == ["green", "red"]


def test_masks_and_keypoints_of_tiles_lie_in_the_upright_photo(front):
    file = scene((420, 300), *OBJECTS, orientation=6)
    for model in "shapes", "named-shapes":
        assert_finds_both(answer := v1_raw(front, model, file, "?tile=100")[0])
        for box in answer:
            pixels, left, top = run_lengths.decode(box["mask"])
            height, width = pixels.shape
            assert box["mask"]["size"] == [300, 420]
            assert (left, top, left + width, top + height) == pytest.approx(edges(box), abs=1)
            corners = [point[axis] for point in box["keypoints"] for axis in "xy"]
            assert corners == pytest.approx(edges(box), abs=2)
    body = {"inputs": b64(file), "parameters": {"tile": 100, "subtask": "instance"}}
    found = ok(front.http.post("/models/named-shapes", json=body))
    assert [each["mask"][:10] for each in found] == ["iVBORw0KGg"] * 2  # a PNG


def test_too_many_tiles_are_refused_before_any_decoding(front):
    cut_short = {"b64": b64(encode(photo(420, 300), "JPEG")[:-2000])}  # only decoding shows that
    body = {"instances": [cut_short] * 2, "parameters": {"tile": 100}}
    reply = front.http.post("/v1/models/patches:predict", json=body)
    assert (reply.status_code, "needs 42 tiles" in reply.text) == (413, True)
    body = {"instances": [{"b64": b64(PHOTO)}] * 2, "parameters": {"tile": 100}}
    reply = front.http.post("/v1/models/counted:predict", json=body)  # its hook takes one at a time
    assert (reply.status_code, "needs 42 tiles" in reply.text) == (413, True)
    for query in "tile=-1", "tile=big", "tile=64&overlap=1", "overlap=2":
        reply = front.http.post(f"/v1/models/patches:predict?{query}", content=PHOTO)
        assert (reply.status_code, query.split("&")[-1].split("=")[0] in reply.text) == (400, True)
    assert front.http.post("/v1/models/colours:predict?tile=64", content=PHOTO).status_code == 400


def test_a_request_that_cannot_be_tiled_is_refused(front):
    for route in "/v2/models/patches/infer?tile=100", "/serve/hooked-tiles":
        reply = front.http.post(route, content=PHOTO)
        assert (reply.status_code, "tiles" in reply.text) == (400, True)
    assert ok(front.http.post("/serve/hooked-tiles?tile=0", content=PHOTO)) == []


def test_a_config_cannot_give_tiles_to_a_detector_that_needs_more_than_a_photo():
    image, sizes = TensorSpec("FP32", (-1, 3, 224, 224)), TensorSpec("INT64", (-1, 2))
    for traits in {"inputs": (image,)}, {"inputs": (image, sizes), "recipe": Recipe()}:
        detector = ModelInfo("detector", "detection", **traits)
        assert not with_tiling(detector, Overrides(tiling={"tile": "64"})).tiling
        with pytest.raises(StartupError, match="nothing but a photo"):
            with_tiling(detector, Overrides(tiling={"tile": "64"}, must_tile=True))


def test_the_whole_look_is_what_the_model_saw(front):
    tiled, plain = (
        ok(front.http.post(f"/v1/models/{model}:predict?crops=true", content=PHOTO))["crops"]
        for model in ("named-tiles", "patches")
    )
    assert tiled == plain


def test_tiles_cover_the_photo_and_overlap():
    chance = random.Random(0)
    for _ in range(200):
        size, side = (chance.randint(1, 90), chance.randint(1, 90)), chance.randint(5, 60)
        tiling = Tiling.asked_in({"tile": str(side), "overlap": str(chance.random() * 0.8)})
        rectangles = tiling.rectangles(size)
        assert (len(rectangles), rectangles[-1]) == (tiling.count(size), (0, 0, *size))
        covered = np.zeros(size, bool)
        for left, top, right, bottom in rectangles[:-1] or rectangles:
            assert (right - left, bottom - top) == (min(side, size[0]), min(side, size[1]))
            covered[left:right, top:bottom] = True
        assert covered.all()


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P", "I;16"])
def test_a_region_is_prepared_as_a_file_of_it_would_be(mode):
    chance, image = random.Random(mode), photo(96, 72).convert(mode.partition(";")[0]).convert(mode)
    if mode == "RGBA":
        image.putalpha(photo(96, 72).convert("L"))
    recipes = [
        Recipe(size=24),
        Recipe(size=32, mode="pad", antialias=False, background=114),
        Recipe(size=(20, 40), mode="fit", channels="BGR"),
    ]
    backgrounds = {recipe.background for recipe in recipes}
    for orientation in range(1, 9):
        file = encode(image, exif=exif(orientation))
        decoded = PREPROCESSOR.read(file, lambda source: DecodedPhoto.of(source, backgrounds))
        for recipe in recipes:
            (left, right), (top, bottom) = (
                sorted(chance.sample(range(n), 2)) for n in decoded.size
            )
            ours = PREPROCESSOR.prepare_region(Region(decoded, (left, top, right, bottom)), recipe)
            alone = PREPROCESSOR.prepare(
                encode(upright(file).crop((left, top, right, bottom))), recipe
            )
            assert ours.placement == alone.placement
            assert np.abs(ours.pixels.astype(int) - alone.pixels).max() <= 2


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "TIFF"), ("P", "GIF"), ("RGBA", "WEBP")],
)
def test_a_whole_photo_as_a_region_is_prepared_as_its_file_is(mode, kind):
    file = encode(photo(96, 72).convert(mode), kind, exif=exif(6))
    for recipe in Recipe(size=32), Recipe(size=(24, 40), mode="fit", upright=False):
        decoded = PREPROCESSOR.read(file, partial(DecodedPhoto.of, backgrounds=[recipe.background]))
        ours = PREPROCESSOR.prepare_region(Region(decoded, decoded.whole), recipe)
        alone = PREPROCESSOR.prepare(file, recipe)
        assert (ours.placement, ours.pixels.tobytes()) == (alone.placement, alone.pixels.tobytes())


def test_a_large_region_is_resized_where_it_lies():
    file, recipe = encode(photo(2000, 1600), "JPEG", exif=exif(8)), Recipe(size=32, mode="squash")
    decoded = PREPROCESSOR.read(file, lambda source: DecodedPhoto.of(source, [recipe.background]))
    ours = PREPROCESSOR.prepare_region(Region(decoded, rectangle := (90, 300, 1590, 1900)), recipe)
    theirs = upright(file).crop(rectangle).resize((32, 32), Image.BILINEAR)
    assert np.abs(np.asarray(Image.open(io.BytesIO(ours.to_png(recipe))), int) - theirs).mean() < 1


def test_a_merged_box_has_every_parts_mask_and_the_largest_parts_keypoints():
    chance, size = np.random.default_rng(0), (30, 20)
    for _ in range(50):
        expected, found = np.zeros(size[::-1], bool), []
        for score, left, top, width, height in (
            (0.9, 5, 4, 9, 8),
            (0.8, 7, 0, 23, 20),
            (0.7, 6, 5, 4, 3),
        ):
            pixels = chance.random((height, width)) < chance.choice([0, 0.5, 1])
            expected[top : top + height, left : left + width] |= pixels
            entry = {
                "index": 0,
                "score": score,
                "box": {"xmin": 0, "ymin": 0, "xmax": width, "ymax": height},
                "mask": run_lengths.encode(run_lengths.Window(pixels), (width, height)),
                "keypoints": [{"name": "nose", "x": 3, "y": 2, "score": score}],
            }
            found.append(Found(entry, (left, top, left + width, top + height)))
        (entry,) = merged(found, size, threshold=0.5, top_k=9)
        assert (entry["score"], [*edges(entry)]) == (0.9, [5, 0, 30, 20])
        assert entry["mask"] == run_lengths.encode(run_lengths.Window(expected), size)
        assert entry["keypoints"] == [{"name": "nose", "x": 10, "y": 2, "score": 0.8}]


def test_a_keypoint_beyond_the_largest_parts_tile_comes_from_a_part_that_sees_it():
    def part(left, xmin, xmax, *points):
        keypoints = [{"name": "", "x": x, "y": 5, "score": score} for x, score in points]
        box = {"xmin": xmin, "ymin": 0, "xmax": xmax, "ymax": 10}
        entry = {"index": 0, "score": 0.9, "box": box, "keypoints": keypoints}
        return Found(entry, (left, 0, left + 100, 100))

    # The object reaches from 40 to 115, and each tile's edge stops the points beyond it.
    largest = part(0, 40, 100, (50, 1), (100, 1), (90, 0.2))
    other = part(80, 0, 35, (0, 1), (32, 1), (30, 0.4))
    (entry,) = merged([largest, other], (180, 100), threshold=0.5, top_k=9)
    assert [point["x"] for point in entry["keypoints"]] == [50, 112, 90]


def test_a_tiles_masks_need_no_room_beyond_what_was_claimed_with_its_photo():
    reply = whole_photo_masks(20, (640, 640), is_ragged=False)
    outputs = tuple(TensorSpec("FP32", each.shape) for each in reply.outputs.values())
    prepaid = working_memory(replace(reply.info, recipe=Recipe(size=32), outputs=outputs))
    admission = Admission(ServerSettings(memory_limit=64 << 30))

    async def answer(ticket):
        try:
            return await make_answers(Call("v1", {}, 60, ticket), Detection({}), reply)
        finally:
            ticket.reset_to(0)

    with Claim(admission.account) as one, Claim(admission.account) as another:
        for claim in one, another:
            claim.set(64 << 30)
        assert asyncio.run(answer(Ticket(admission, prepaid)))[0].count(b"counts") == 20
        with pytest.raises(NoRoomError):
            asyncio.run(answer(Ticket(admission)))


def test_a_dynamic_exports_tiles_claim_as_much_as_a_fixed_ones():
    def claimed(*shapes):
        outputs = tuple(TensorSpec("FP32", shape) for shape in shapes)
        return working_memory(ModelInfo("m", recipe=Recipe(size=640), outputs=outputs))

    fixed = claimed((-1, 116, 8400), (-1, 32, 160, 160))
    assert fixed <= claimed((-1, 116, -1), (-1, 32, -1, -1)) < 1.5 * fixed


def test_merging_ragged_masks_takes_no_more_than_is_claimed():
    size, box = (400, 300), {"xmin": 0, "ymin": 0, "xmax": 400, "ymax": 300}
    pixels = np.random.default_rng(0).random(size[::-1]) < 0.5
    mask = run_lengths.encode(run_lengths.Window(pixels), size)
    found = [Found({"index": 0, "score": 0.9, "box": box, "mask": mask}, (0, 0, *size))] * 3
    tracemalloc.start()
    try:
        merged(found, size, threshold=0.5, top_k=9)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= merging_memory(found)
