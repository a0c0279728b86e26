"""mAP is that of COCO's own evaluation, and two detectors are scored on the same categories."""

import json

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from pixrelay.evaluation.accuracy import BoxLabels
from pixrelay.evaluation.coco import Coco

NAMES = ("cat", "dog", "owl")


def scorer(folder, truth, *labels):
    """`truth` has each photo's boxes, as a category, COCO's `bbox`, and whether it is a crowd."""
    stated = {
        "images": [{"id": n, "file_name": f"{n:03}.png"} for n in range(len(truth))],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": n, "category_id": category, "bbox": sides, "iscrowd": is_crowd}
            for n, boxes in enumerate(truth)
            for category, sides, is_crowd in boxes
        ],
    }
    (file := folder / "boxes.json").write_text(json.dumps(stated))
    photos = [str(folder / image["file_name"]) for image in stated["images"]]
    return Coco(file, str(folder), photos, [*map(BoxLabels, labels)]), stated


def entry(index, sides, score=0.9, labels=NAMES):
    left, top, width, height = sides
    edges = {"xmin": left, "ymin": top, "xmax": left + width, "ymax": top + height}
    return {"label": labels[index], "index": index, "score": score, "box": edges}


@pytest.mark.parametrize("seed", range(3))
def test_map_is_the_librarys_with_crowds_and_ties(tmp_path, seed):
    random = np.random.default_rng(seed)

    def boxes(most):
        """On a coarse grid, so that many overlap, and some equally."""
        sides = random.integers([0, 0, 6, 6], [4, 4, 10, 10], (random.integers(most), 4)).tolist()
        return [(int(random.integers(3)), each) for each in sides]

    truth = [[(*box, int(random.random() < 0.15)) for box in boxes(8)] for _ in range(40)]
    found = [[(*box, round(random.random(), 1)) for box in boxes(20)] for _ in truth]
    coco, stated = scorer(tmp_path, truth, NAMES)
    for photo, its in zip(coco.photos, found, strict=True):
        coco.add(photo, [[entry(*box) for box in its]])

    def data_set(annotations):
        numbered = [box | {"id": n, "area": 1} for n, box in enumerate(annotations, 1)]
        return COCO(stated | {"annotations": numbered})

    results = [
        {"image_id": n, "category_id": category, "bbox": sides, "score": score}
        for n, its in enumerate(found)
        for category, sides, score in its
    ]
    library = COCOeval_faster(data_set(stated["annotations"]), data_set(results), "bbox")
    library.run()
    assert [each.figures[0].value for each in coco.measurements()] == pytest.approx(
        library.stats[:2], abs=1e-9
    )
    by_class = library.eval["precision"][..., 0, -1].mean((0, 1))
    assert [each.values[0] for each in coco.classes()] == pytest.approx(by_class, abs=1e-9)


def test_a_detector_gains_nothing_by_dropping_a_hard_category(tmp_path):
    here, there, fewer = [0, 0, 9, 9], [20, 20, 9, 9], ("dog", "cat")
    coco, _ = scorer(tmp_path, [[(0, here, 0), (2, there, 0)]] * 60, NAMES, fewer)
    for number, photo in enumerate(coco.photos):
        first = [entry(0, here), *[entry(2, there)] * (number % 2)]
        coco.add(photo, [first, [entry(1, here, labels=fewer)]])
    difference = coco.measurements()[0].difference
    assert (difference.value, difference.high < 0) == (pytest.approx(-0.25, abs=0.01), True)
    assert "--against lacks the classes ['owl']" in coco.notes[0]


@pytest.mark.parametrize(("photos", "margin"), [(20, 1), (30, 0.1), (300, 0.01)])
def test_two_detectors_that_never_differ_may_yet_differ_on_other_photos(tmp_path, photos, margin):
    coco, _ = scorer(tmp_path, [[(0, [0, 0, 9, 9], 0)]] * photos, NAMES, NAMES)
    for photo in coco.photos:
        coco.add(photo, [[entry(0, [0, 0, 9, 9])]] * 2)
    difference = coco.measurements()[0].difference
    assert (difference.low, difference.high) == pytest.approx((-margin, margin))


def test_a_wrong_box_is_confused_missed_or_extra(tmp_path):
    places = [[20 * n, 0, 9, 9] for n in range(5)]
    truth = [(0, places[0], 0), (0, places[1], 0), (1, places[2], 0), (2, places[3], 1)]
    coco, _ = scorer(tmp_path, [truth], NAMES)
    in_crowd = [entry(2, [60, 0, 3, 3]), entry(2, [64, 4, 3, 3])]
    found = [entry(1, places[0]), entry(0, places[0], 0.8), entry(1, places[1]), *in_crowd]
    coco.add(coco.photos[0], [[*found, entry(1, places[2], 0.4)]])
    confusions = {(each.truth, each.answer): each.counts for each in coco.confusions()}
    assert confusions == {("cat", "dog"): [1], ("dog", None): [1], (None, "dog"): [1]}
