"""Saves each photo with its boxes, masks and keypoints, as the playground draws them."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pybase64
from PIL import Image, ImageColor, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngImageFile, PngInfo

from pixrelay.cli.files import write_atomically
from pixrelay.cli.records import Record, best_class, name_of, printable
from pixrelay.errors import BadInputError, StartupError
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import EDGES, Rectangle
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings

_SIDE = 16384  # The longest side that a recipe allows.
_FULL_SIZE = Recipe(mode="fit", size=(_SIDE, _SIDE), enlarge=False)
_BACKGROUNDS = (None, "background", "__background__")
_OPACITY = 128  # of a mask's tint
_LABEL_ROWS = (0, -1, 1, -2, 2)  # from its box's top, the nearest first
_LEAST_SCORE = 0.5  # of a keypoint that is drawn
# COCO's skeleton, as chains of keypoints. The playground's instances.js has the same.
_SKELETON = (
    "left_ankle left_knee left_hip right_hip right_knee right_ankle",
    "left_wrist left_elbow left_shoulder right_shoulder right_elbow right_wrist",
    "left_hip left_shoulder left_ear left_eye nose right_eye right_ear right_shoulder right_hip",
    "left_eye right_eye",
)


class Drawings:
    def __init__(self, folder: Path, paths: Sequence[str]) -> None:
        given = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  links stay
        if any(path.is_dir() and folder.resolve().is_relative_to(path.resolve()) for path in given):
            raise StartupError(f"--draw {folder} is among the photos; choose another folder")
        self._folder = folder
        self._signature = PngInfo()
        self._signature.add_text("Software", "pixrelay")
        self._root = os.path.commonpath([p if p.is_dir() else p.parent for p in given])
        self._preprocessor = Preprocessor(ServerSettings.max_pixels)

    def add(self, record: Record) -> None:
        """This blocks, so call it in a thread."""
        if record.error:
            return
        if not (record.answer == [] or record.boxes or record.shares):
            raise BadInputError("--draw needs a server with --task detection or segmentation")
        file = self._folder / f"{os.path.relpath(record.path, self._root)}.png"
        if file.exists() and not _is_drawing(file):
            raise StartupError(f"--draw would replace {file}; move it, or choose another folder")
        try:
            pixels, placement = self._preprocessor.prepare(
                Path(record.path).read_bytes(), _FULL_SIZE
            )
            picture = Image.fromarray(pixels.transpose(1, 2, 0))
            if record.shares:
                _tint(picture, record.answer["mask"], record.shares)
            scale = picture.width / placement.size[0]
            for draw in (_instance_mask, _keypoints, _frame):
                for entry in reversed(record.boxes):  # the best on top
                    draw(picture, entry, scale)
            _labels(picture, record.boxes, scale)
        except (LookupError, TypeError, ValueError) as error:  # a hook may answer anything
            problem = f"a mask or keypoints in a form that --draw doesn't know ({error!r})"
            raise BadInputError(printable(f"{record.path} got {problem}")) from None
        except OSError as error:
            raise StartupError(f"can't draw {printable(str(file))}: {error}") from None
        save = partial(picture.save, format="PNG", compress_level=1, pnginfo=self._signature)
        write_atomically({file: save})


def _is_drawing(file: Path) -> bool:
    """Whether an earlier run wrote it. A user's own mask or photo may have such a name."""
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(file) as picture:
        return picture.info.get("Software") == "pixrelay"
    return False


def _colour(index: int) -> tuple[int, ...]:
    """The golden angle keeps neighbouring classes apart."""
    return ImageColor.getrgb(f"hsl({index * 137.5 % 360}, 85%, 60%)")


def _line_width(picture: Image.Image) -> int:
    return max(2, max(picture.size) // 250)


def _instance_mask(picture: Image.Image, entry: dict[str, Any], scale: float) -> None:
    if "mask" not in entry:
        return
    pixels, left, top = run_lengths.decode(entry["mask"])
    if pixels.size:
        opacity = Image.fromarray(pixels * np.uint8(_OPACITY))
        size = math.ceil(opacity.width * scale), math.ceil(opacity.height * scale)
        corner = round(left * scale), round(top * scale)
        picture.paste(_colour(entry["index"]), corner, opacity.resize(size))


def _keypoints(picture: Image.Image, entry: dict[str, Any], scale: float) -> None:
    draw, colour, line = ImageDraw.Draw(picture), _colour(entry["index"]), _line_width(picture)
    seen = [
        (point["name"], (point["x"] * scale, point["y"] * scale))
        for point in entry.get("keypoints", ())
        if point["score"] > _LEAST_SCORE
    ]
    named = dict(seen)
    for bone in (pair for chain in _SKELETON for pair in pairwise(chain.split())):
        if all(name in named for name in bone):
            draw.line([named[name] for name in bone], colour, line)
    for _, place in seen:
        draw.circle(place, 2 * line, colour, "black", line // 2)


def _frame(picture: Image.Image, entry: dict[str, Any], scale: float) -> None:
    box = [entry["box"][edge] * scale for edge in EDGES]
    ImageDraw.Draw(picture).rectangle(box, None, _colour(entry["index"]), _line_width(picture))


def _labels(picture: Image.Image, boxes: list[dict[str, Any]], scale: float) -> None:
    """The best box chooses its place first. A label that finds no free one lies under others."""
    draw, line = ImageDraw.Draw(picture), _line_width(picture)
    font, height = ImageFont.load_default(7 * line), 9 * line
    placed: list[tuple[Rectangle, str, int]] = []
    for entry in boxes:
        text = printable(f" {name_of(entry)} {entry['score']:.0%}{best_class(entry)} ")
        width = round(draw.textlength(text, font))
        x, y = (round(entry["box"][edge] * scale) for edge in ("xmin", "ymin"))
        left = max(0, min(x, picture.width - width))
        tops = (max(0, min(y + row * height, picture.height - height)) for row in _LABEL_ROWS)
        places = [(left, top, left + width, top + height) for top in tops]
        free = (place for place in places if not any(_overlap(place, p) for p, _, _ in placed))
        placed.append((next(free, places[0]), text, entry["index"]))
    for place, text, index in reversed(placed):
        draw.rectangle(place, _colour(index))
        draw.text(place[:2], text, "black", font)


def _overlap(a: Rectangle, b: Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def _tint(picture: Image.Image, mask: str, classes: list[dict[str, Any]]) -> None:
    stored = Image.open(io.BytesIO(pybase64.b64decode(mask)))
    indexes = stored.resize(picture.size, Image.Resampling.NEAREST)
    tints = np.zeros((1 << 16, 4), np.uint8)
    for entry in classes:
        if entry["index"] or entry["label"] not in _BACKGROUNDS:
            tints[entry["index"]] = *_colour(entry["index"]), _OPACITY
    layer = Image.fromarray(tints[np.asarray(indexes)])
    picture.paste(layer, mask=layer)
