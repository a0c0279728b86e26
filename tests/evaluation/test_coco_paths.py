"""Video frames have the same names in every clip."""

import cProfile
import json
import pstats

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


def test_merged_files_that_reuse_an_id_are_refused(tmp_path):
    images = [{"id": 1, "file_name": name} for name in ("a.jpg", "b.jpg")]
    stated = {"images": images, "categories": [], "annotations": []}
    (file := tmp_path / "boxes.json").write_text(json.dumps(stated))
    with pytest.raises(StartupError, match="several photos have the id '1'"):
        Coco(file, tmp_path, [str(tmp_path / "b.jpg")], [BoxLabels(("cat",))])


def test_ten_times_the_frames_take_ten_times_the_work(tmp_path):
    assert calls_for(300, tmp_path) < 12 * calls_for(30, tmp_path)
