"""`pixrelay evaluate`, against running services."""

import json

import pytest

from tests.evaluation import models
from tests.evaluation.support import fill
from tests.repository.support import add_version
from tests.support.colours import PRIMARIES
from tests.support.requests import png
from tests.support.services import run, running

pytestmark = pytest.mark.warm_starts
BY_WORDNET_ID = {"n01440764": ["red"], "n01443537": ["blue"], "n01484850": ["lime"]}


def evaluate(folder, url, *flags):
    done = run("evaluate", folder, "--url", url, *flags, "--format", "json")
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    found["values"] = [round(figure["value"], 3) for figure in found["figures"]]
    return found | {"status": done.returncode, "notes": " ".join(found["notes"])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for version in (1, 2, 3):
        add_version(root, version)
    (root / "colours/config.pbtxt").write_text("version_policy {all {}}")
    (root / "colours/3/config.yaml").write_text("recipe: {channels: RGB}")  # it was made for BGR
    for name, key in (("Detector", "box_layout: yolov8"), ("OneLogit", "")):
        (root / name / "1").mkdir(parents=True)
        (root / name / "1/config.yaml").write_text(f"model: {models.__file__}:{name}\n{key}")
    with running("serve", "--model-repository", root) as both:
        yield f"{both.url}/v2/models"


def test_top_1_and_top_5_come_from_the_subfolders(tmp_path, tiny_fronts):
    # Cyan is the farthest of eight colours from red, and yellow among the nearest.
    fill(tmp_path, {"Red": ["red", "red", "yellow", "cyan"], "blue/deep": ["blue"], "": ["red"]})
    (tmp_path / "Red/Thumbs.db").write_text("no photo")
    found = evaluate(tmp_path, tiny_fronts["grpc-v2"].url)
    assert (found["values"], found["answered"], found["status"]) == ([0.6, 0.8], 5, 0)
    assert "Left out 1 photos" in found["notes"]
    assert "Too few photos" in found["notes"]

    (tmp_path / "Red/broken.png").write_bytes(png("red")[:60])
    (tmp_path / "Red/empty.JPG").touch()
    done = run("evaluate", tmp_path, "--url", tiny_fronts["predictor"].url)
    assert "Left out 2 photos that got no answer" in done.stdout
    assert "0.600 (top-1 accuracy), 95% interval 0.231 to 0.882" in done.stdout
    assert (done.returncode, "broken.png: can't decode" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("model", "folders", "note"),
    [
        ("colours/versions/1", BY_WORDNET_ID, "sorted order"),
        ("colours/versions/1", {"2": ["lime"], "00": ["red"]}, "indexes"),
        ("OneLogit", {"red": ["red"], "something else": ["blue", "lime"]}, "taken for 'red'"),
    ],
)
def test_folders_without_a_labels_name(tmp_path, server, model, folders, note):
    found = evaluate(fill(tmp_path, folders), f"{server}/{model}")
    assert (found["values"], note in found["notes"]) == ([1], True)


@pytest.mark.parametrize(
    ("folders", "flags", "cause"),
    [
        ({"red": ["red"], "gren": ["lime"], "blue": ["blue"]}, (), "'gren' is no class"),
        ({"1": ["red"], "2": ["lime"], "3": ["blue"]}, (), "a class's index, from 0"),
        ({"reds": ["red"], "greens": ["lime"], "blues": ["blue"]}, (), "'blues' is no class"),
        ({"": ["red"]}, (), "no subfolder for each class"),
        ({"red": []}, (), "no photos"),
        ({"": ["red"]}, ("--against", "{}/Detector"), "the other detection"),
        ({"": ["red"]}, ("--min-agreement", "0.9"), "needs --against"),
    ],
)
def test_what_could_only_be_guessed_is_refused(tmp_path, server, folders, flags, cause):
    flags = (flag.format(server) for flag in flags)
    done = run("evaluate", fill(tmp_path, folders), "--url", f"{server}/colours", *flags)
    assert (done.returncode > 0, done.stdout) == (True, "")
    assert cause in done.stderr


def test_two_versions_are_compared_by_their_labels(tmp_path, server):
    def compared(version):
        first, second = (f"{server}/colours/versions/{each}" for each in (1, version))
        found = evaluate(tmp_path, first, "--against", second, "--min-agreement", "0.9")
        return found["values"], found["verdict"], found["status"]

    fill(tmp_path, {"": [*PRIMARIES.values()]})
    assert compared(2) == ([1], "undecided", 1)
    fill(tmp_path, {"": [*PRIMARIES.values()] * 15})
    assert compared(2) == ([1], "above", 0)
    assert compared(3) == ([0.333], "below", 1)


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "images").mkdir()
    categories = [{"id": 7 * n, "name": name.title()} for n, name in enumerate(PRIMARIES)]
    stated = {"images": [], "categories": categories, "annotations": []}
    for number in range(40):
        stated["images"].append({"id": f"i{number}", "file_name": f"C:\\data\\{number}.png"})
        for name, box in models.write_squares(tmp_path / f"images/{number}.png", number):
            category = 7 * [*PRIMARIES].index(name)
            stated["annotations"] += [
                {"image_id": f"i{number}", "category_id": category, "bbox": box}
            ]
    return stated


def test_map_comes_from_cocos_annotations(tmp_path, server, coco):
    (tmp_path / "boxes.json").write_text(json.dumps(coco), "utf-8-sig")
    found = evaluate(tmp_path, f"{server}/Detector")
    assert found["values"] == [1, 1]
    assert 0.9 < found["figures"][0]["low"] < 1

    for each in coco["annotations"]:
        if each["category_id"] == 0:  # an IoU of 0.73 passes five of the ten thresholds
            each["bbox"][2] *= 0.73
    coco["categories"].append({"id": 99, "name": "mauve"})
    coco["annotations"].append({"image_id": "i0", "category_id": 99, "bbox": [0, 0, 9, 9]})
    coco["images"].append({"id": "absent", "file_name": "absent.png"})
    (file := tmp_path / "other.json").write_text(json.dumps(coco))
    found = evaluate(tmp_path / "images", f"{server}/Detector", "--annotations", file)
    assert found["values"] == [0.833, 1]
    assert all(note in found["notes"] for note in ("mauve", "Left out 1 annotated"))
    assert "over 3 of 4 categories" in found["figures"][0]["measure"]

    file.write_text('{"images": []}')
    for flags, cause in (((), "has 2 JSON files"), (("--annotations", file), "COCO's format")):
        assert cause in run("evaluate", tmp_path, "--url", f"{server}/Detector", *flags).stderr


@pytest.mark.parametrize(
    ("key", "places", "change", "cause"),
    [
        ("annotations", [0], {"image_id": "other"}, "the image 'other' is not listed"),
        ("categories", [1], {"name": "RED"}, "are one class of the model"),
        ("images", range(40), {"width": 128, "height": 128}, "were annotated at another size"),
        ("images", [3], {"width": 128, "height": 64}, "Left out 1 photos that were annotated at"),
    ],
)
def test_boxes_that_would_be_misread_are_not(tmp_path, server, coco, key, places, change, cause):
    for image in coco["images"]:
        image |= {"width": models.SIDE, "height": models.SIDE}
    for place in places:
        coco[key][place] |= change
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    done = run("evaluate", tmp_path, "--url", f"{server}/Detector")
    assert cause in done.stdout + done.stderr
