"""Mask mAP and keypoint mAP are those of COCO's own evaluation."""

import json

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from pixrelay.cli.report import Report
from pixrelay.cli.scoring import Findings
from pixrelay.evaluation.accuracy import BoxLabels
from pixrelay.evaluation.coco import Coco
from pixrelay.imaging.run_lengths import Window, empty, encode
from tests.evaluation.test_average_precision import NAMES, entry

SIZE = WIDTH, HEIGHT = 60, 50


def instance(random, near=None):
    """A category, a box, a mask that fills most of it, and 17 keypoints."""
    category, sides, points = near or (
        int(random.integers(2)),
        random.integers([0, 0, 15, 15], [20, 15, 35, 30]),
        random.uniform(0, 50, (17, 2)),
    )
    if near:
        sides = (sides + random.integers(-2, 3, 4)).clip(0)
        points = points + random.normal(0, random.uniform(0.3, 3), (17, 2))
    return category, sides, points


def mask_in(sides, random):
    left, top, width, height = sides.tolist()
    return encode(Window(random.random((height, width)) < 0.95, left, top), SIZE)


def annotation(photo, category, sides, points, random):
    left, top, width, height = sides.tolist()
    seen = random.integers(0, 3, (17, 1)) * (random.random() > 0.2)
    is_crowd = random.random() < 0.1
    corners = [left, top, left + width, top, left + width, top + height, left, top + height]
    forms = [corners], mask_in(sides, random), {"size": [HEIGHT, WIDTH], "counts": [500, 2500]}
    return {
        "image_id": photo,
        "category_id": category,
        "bbox": sides.tolist(),
        "area": width * height,
        "iscrowd": int(is_crowd),
        "segmentation": forms[2 if is_crowd else random.integers(2)],
        "keypoints": np.hstack([points, seen]).ravel().tolist(),
        "num_keypoints": int(np.count_nonzero(seen)),
    }


def answer(category, sides, points, random):
    keypoints = [{"name": "", "x": x, "y": y, "score": 1} for x, y in points.tolist()]
    box = entry(category, sides.tolist(), random.random())
    return box | {"mask": mask_in(sides, random), "keypoints": keypoints}


def data_set(seed, photos):
    random = np.random.default_rng(seed)
    truth = [[instance(random) for _ in range(random.integers(1, 4))] for _ in range(photos)]
    stated = {
        "images": [
            {"id": n, "file_name": f"{n:03}.png", "width": WIDTH, "height": HEIGHT}
            for n in range(photos)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES[:2])],
        "annotations": [annotation(n, *one, random) for n, its in enumerate(truth) for one in its],
    }
    answers = [
        [
            answer(*instance(random, one), random)
            for one in its
            for _ in range(random.choice([0, 1, 2, 25], p=[0.1, 0.5, 0.3, 0.1]))
        ]
        for its in truth
    ]
    return stated, answers


def scored(folder, stated, *answers):
    (file := folder / "instances.json").write_text(json.dumps(stated))
    photos = sorted({str(folder / image["file_name"]) for image in stated["images"]})
    coco = Coco(file, str(folder), photos, [BoxLabels(NAMES)] * len(answers))
    for photo, *its in zip(coco.photos, *answers, strict=True):
        coco.add(photo, its)
    return {each.figures[0].measure: each.figures[0].value for each in coco.measurements()}, coco


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "name"), [("segm", "mask mAP at IoU"), ("keypoints", "keypoint mAP at OKS")]
)
def test_the_figures_are_the_librarys(tmp_path, seed, kind, name):
    stated, answers = data_set(seed, 30)
    figures, _ = scored(tmp_path, stated, answers)
    results = [
        {"image_id": n, "category_id": each["index"], "score": each["score"], "area": 1}
        | {"segmentation": each["mask"], "bbox": [0, 0, 1, 1]}
        | {"keypoints": [v for point in each["keypoints"] for v in (point["x"], point["y"], 1)]}
        for n, its in enumerate(answers)
        for each in its
    ]
    true, found = (
        COCO(stated | {"annotations": [each | {"id": n} for n, each in enumerate(boxes, 1)]})
        for boxes in (stated["annotations"], results)
    )
    library = COCOeval_faster(true, found, kind)
    library.run()
    ours = [figures[f"{name} {span}"] for span in ("0.50 to 0.95", "0.50")]
    assert ours == pytest.approx(library.stats[:2], abs=1e-9)
    assert 0.05 < ours[0] < ours[1] < 1


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"segmentation": []}, "mask mAP was not measured: 1 annotations have neither"),
        ({"segmentation": [[0, 0, 1e30, 0, 5, 5]]}, "1 annotations have neither"),
        ({"segmentation": {"size": [5, 5], "counts": [25]}}, "at another size"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 20]}}, "don't add up"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "52"}}, "don't add up"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "zz!"}}, "not COCO's compressed"),
        ({"keypoints": [1, 2, 2]}, "the model gives 17 keypoints, and an annotation 1"),
        ({"keypoints": "none"}, "keypoint mAP was not measured"),
    ],
)
def test_an_unusable_annotation_costs_only_its_own_measure(tmp_path, change, note):
    stated, answers = data_set(0, 3)
    answers[0] += answers[1] + answers[2]
    stated["annotations"][0] |= change
    figures, coco = scored(tmp_path, stated, answers)
    assert (len(figures), len(coco.notes)) == (4, 1)
    assert note in coco.notes[0]


def test_numbers_as_text_ids_as_floats_and_repeated_entries_change_nothing(tmp_path):
    stated, answers = data_set(0, 8)
    expected, _ = scored(tmp_path, stated, answers)
    for each in stated["annotations"]:
        each |= {key: float(each[key]) for key in ("image_id", "category_id")}
        each |= {"area": str(each["area"]), "keypoints": [*map(str, each["keypoints"])]}
    stated |= {key: stated[key] * 2 for key in ("images", "categories")}
    figures, coco = scored(tmp_path, stated, answers)
    assert (figures, coco.notes) == (expected, [])


def test_a_plain_detector_gets_only_the_boxes_figures(tmp_path):
    stated, _ = data_set(0, 3)
    stated["annotations"][0]["segmentation"] = "odd"
    figures, coco = scored(tmp_path, stated, [[entry(0, [0, 0, 9, 9])]] * 3)
    assert ([*figures], coco.notes) == (["mAP at IoU 0.50 to 0.95", "mAP at IoU 0.50"], [])


@pytest.mark.parametrize(
    ("ruined", "measure"),
    [
        ({}, None),
        ({"mask": empty(SIZE)}, "mask mAP"),
        ({"keypoints": [{"x": 999, "y": 999}] * 17}, "keypoint mAP"),
        ({"keypoints": [{"x": 0, "y": 0}]}, "keypoint mAP was not measured"),
    ],
)
def test_the_gates_judge_masks_and_keypoints_too(tmp_path, ruined, measure):
    stated, _ = data_set(0, 40)
    random = np.random.default_rng(0)
    truth = [instance(random) for _ in stated["images"]]
    stated["annotations"] = [annotation(n, *one, random) for n, one in enumerate(truth)]
    answers = [[answer(*one, random)] for one in truth]
    _, coco = scored(tmp_path, stated, answers, [[box | ruined for box in its] for its in answers])
    report = Report(Findings(["old", "new"], accuracy=coco), None, 0.1, 0.2)
    failed = [line for line in report.as_text().splitlines() if " fails. " in line]
    assert [measure in line for line in failed] == ([True, True] if measure else [])
    assert report.has_passed == (not measure)
