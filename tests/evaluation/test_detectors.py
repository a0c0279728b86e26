"""`pixrelay evaluate` compares detectors and pipelines, with tiles or without."""

import json

import pytest

from tests.evaluation.support import evaluate
from tests.pipelines.scenes import scene
from tests.support.colours import PRIMARIES, write_colours, write_patches, write_quarters
from tests.support.services import run, running

pytestmark = pytest.mark.warm_starts
FRUITS = {"red": "cherry", "green": "lime", "blue": "plum"}
CONFIGS = {
    "swapped": "labels: [blue, green, red]",
    "fruit/1": "labels: [cherry, lime, plum]",
    "fruit/2": "labels: [plum, lime, cherry]",  # It takes cherries for plums.
    "good": "pipeline: {detect: patches, then: fruit/1}",
    "bad": "pipeline: {detect: patches, then: fruit/2}",
    "reds": "pipeline: {detect: patches, then: quarters, classes: [red]}",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in "patches", "swapped":
        write_patches(root / name / "1")
    for version in "12":
        write_colours(root / "fruit" / version, size=16)
    write_quarters(root / "quarters/1")
    for name, config in CONFIGS.items():
        (folder := root / (name if "/" in name else f"{name}/1")).mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(config)
    (root / "fruit/config.yaml").write_text("traffic: {1: 100, 2: 0}")
    with running("serve", "--model-repository", root) as both:
        yield both.url


def annotate(folder, names, photos=36, side=128, box=(32, 32, 96, 96)):
    """Each photo has one square, whose category is `names[colour]`."""
    colours = [[*PRIMARIES][number % 3] for number in range(photos)]
    for number, colour in enumerate(colours):
        (folder / f"{number}.png").write_bytes(scene((side, side), (colour, None, box)))
    sides = [*box[:2], box[2] - box[0], box[3] - box[1]]
    stated = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(photos)],
        "categories": [{"id": colour, "name": names[colour]} for colour in PRIMARIES],
        "annotations": [
            {"image_id": n, "category_id": colour, "bbox": sides}
            for n, colour in enumerate(colours)
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(stated))
    return folder


@pytest.fixture
def report(server, tmp_path):
    def of(model, against=None, *flags):
        other = ("--against", f"{server}/v2/models/{against}") if against else ()
        done = evaluate(
            tmp_path, "--url", server, "--model", model, *other, *flags, "--format=json"
        )
        assert done.stdout.startswith("{"), done.output
        found = json.loads(done.stdout)
        found["by class"] = {each["name"]: each["values"] for each in found["classes"]}
        return found | {"notes": " ".join(found["notes"])}

    return of


def test_two_detectors_are_compared_by_map(report, tmp_path):
    annotate(tmp_path, {colour: colour for colour in PRIMARIES})
    found = report("patches", "swapped", "--max-drop", 0.01, "--mistakes", tmp_path / "m.csv")
    assert found["comparisons"][0]["difference"]["value"] == pytest.approx(-2 / 3)
    assert (found["figures"][0]["value"], found["verdict"]) == (pytest.approx(12 / 60), "below")
    assert found["by class"] == {"blue": [1, 0], "red": [1, 0], "green": [1, 1]}
    assert (tmp_path / "m.csv").read_text().count("red taken for blue") == 12
    assert report("swapped", "patches", "--max-drop", 0)["verdict"] == "above"


def test_a_pipeline_is_judged_by_the_model_that_knows_the_categories(report, tmp_path):
    annotate(tmp_path, FRUITS)
    found = report("good", "bad", "--max-drop", 0.01)
    assert found["by class"] == {"cherry": [1, 0], "plum": [1, 0], "lime": [1, 1]}
    assert (found["figures"][0]["value"], found["verdict"]) == (pytest.approx(12 / 60), "below")
    assert "--against are judged by its classifier's top class" in found["notes"]

    annotate(tmp_path, {colour: colour for colour in PRIMARIES})
    found = report("bad")
    assert (found["figures"][0]["value"], "its detector's label" in found["notes"]) == (1, True)
    assert report("reds")["by class"] == {"red": [1]}


def test_tiles_reach_the_detector(server, report, tmp_path):
    annotate(tmp_path, {colour: colour for colour in PRIMARIES}, 3, 512, (300, 200, 304, 204))
    assert report("patches")["figures"][1]["value"] == 0
    assert report("patches", None, "--tile", 64, "--overlap", 0)["figures"][1]["value"] == 1
    flags = "--url", server, "--tile", 64, "--model"
    assert "red" in run("predict", tmp_path / "0.png", *flags, "patches").stdout
    assert "takes no tiles" in evaluate(tmp_path, *flags, "fruit").output
