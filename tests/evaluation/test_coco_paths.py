"""Video frames have the same names in every clip."""

import cProfile
import json
import pstats
from itertools import permutations

import pytest

from pixrelay.errors import StartupError
from pixrelay.evaluation.accuracy import BoxLabels
from pixrelay.evaluation.coco import Coco


def calls_for(count, root):
    names = [f"clip{number}/0001.jpg" for number in range(count)]
    stated = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(names)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1]}],
    }
    (file := root / "boxes.json").write_text(json.dumps(stated))
    photos = sorted(str(root / name) for name in names)
    with cProfile.Profile() as profile:
        assert Coco(file, root, photos, [BoxLabels(("cat",))]).photos == photos
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(("key", "kind"), [("images", "photos"), ("categories", "categories")])
def test_merged_files_that_reuse_an_id_are_refused(tmp_path, key, kind):
    entries = [{"id": 1, "file_name": f"{name}.jpg", "name": name} for name in ("dog", "cat")]
    stated = {"images": [], "categories": [], "annotations": [], key: entries}
    (file := tmp_path / "boxes.json").write_text(json.dumps(stated))
    with pytest.raises(StartupError, match=f"several {kind} have the id '1'"):
        Coco(file, tmp_path, [str(tmp_path / "cat.jpg")], [BoxLabels(("cat",))])


@pytest.mark.parametrize("names", [*permutations(["caf\xe9.jpg", "cafe\u0301.jpg"])])
def test_an_accent_may_be_stored_apart_from_its_letter(tmp_path, names):
    stated = {
        "images": [{"id": 0, "file_name": names[0]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1]}],
    }
    (file := tmp_path / "boxes.json").write_text(json.dumps(stated))
    photos = [str(tmp_path / names[1])]
    assert Coco(file, tmp_path, photos, [BoxLabels(("cat",))]).photos == photos


def test_ten_times_the_frames_take_ten_times_the_work(tmp_path):
    assert calls_for(300, tmp_path) < 12 * calls_for(30, tmp_path)
