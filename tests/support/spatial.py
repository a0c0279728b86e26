"""Photos for detectors and segmenters, and comparisons of their answers with a library's."""

import base64
import io

import numpy as np
from faster_coco_eval import mask as coco
from PIL import Image, ImageOps

from pixrelay.imaging.preprocess import normalise
from pixrelay.protocol.request import Reply
from pixrelay.tasks import task_of
from tests.imaging.pictures import PREPROCESSOR, encode, exif, photo


def photos(*sizes):
    """Each file, with its upright picture. Every second one is turned by its EXIF."""
    files = [
        encode(photo(*size), "JPEG", quality=95, exif=exif(6 if index % 2 else 1))
        for index, size in enumerate(sizes)
    ]
    return [(file, ImageOps.exif_transpose(Image.open(io.BytesIO(file)))) for file in files]


def answer(model, file, **options):
    info = model.info
    pixels, placement = PREPROCESSOR.prepare(file, info.recipe)
    inputs = {info.inputs[0].name: normalise(pixels, info.recipe)[None]}
    reply = Reply(info, model.engine.run(inputs, alone=True), placements={0: placement})
    return task_of(info)({name: str(value) for name, value in options.items()}).answers(reply)[0]


def assert_same_boxes(entries, theirs, size, *, pixels=1, score=0.02, least=5):
    """`theirs` has boxes, scores and labels, as torchvision gives them."""
    boxes, scores, labels = (np.asarray(theirs[key]) for key in ("boxes", "scores", "labels"))
    assert len(entries) == len(boxes) >= least
    assert sorted(entries, key=lambda entry: -entry["score"]) == entries
    ours = np.array([[*entry["box"].values()] for entry in entries])
    for box, own_score, label in zip(boxes.clip(0, size * 2), scores, labels, strict=True):
        is_alike = [e["index"] == label and abs(e["score"] - own_score) < score for e in entries]
        assert np.abs(ours - box).max(1)[is_alike].min(initial=np.inf) <= pixels, (box, label)


def instance_mask(entry):
    mask = entry["mask"]
    return coco.decode(mask | {"counts": mask["counts"].encode()}).astype(bool)


def overlap(one, other):
    return (one & other).sum() / (one | other).sum() if (one | other).any() else 1


def details_apart(entries, theirs, size):
    """For each of their boxes: its mask's IoU, and its keypoints' distances."""
    ours, overlaps, distances = np.array([[*e["box"].values()] for e in entries]), [], []
    for index, box in enumerate(np.asarray(theirs["boxes"]).clip(0, size * 2)):
        apart = np.abs(ours - box).max(1)
        apart += [100 * (e["index"] != theirs["labels"][index]) for e in entries]
        apart += [10 * abs(e["score"] - float(theirs["scores"][index])) for e in entries]
        entry = entries[apart.argmin()]
        if "masks" in theirs:
            overlaps.append(overlap(instance_mask(entry), np.asarray(theirs["masks"][index])))
        if "keypoints" in theirs:
            places = np.asarray(theirs["keypoints"][index])[:, :2].clip(0, size)
            points = [(point["x"], point["y"]) for point in entry["keypoints"]]
            distances += np.linalg.norm(points - places, axis=1).tolist()
    return np.array(overlaps), np.array(distances)


def assert_same_details(entries, theirs, size, **tolerances):
    assert_same_boxes(entries, theirs, size, **tolerances)
    overlaps, distances = details_apart(entries, theirs, size)
    assert len(overlaps) or len(distances)
    assert overlaps.min(initial=1) > 0.95 and distances.max(initial=0) < 1


def mask_of(entry):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["mask"]))))


def assert_same_mask(entry, theirs, labels=None, least=3):
    mask, theirs = mask_of(entry), np.asarray(theirs)
    assert (mask.shape, len(np.unique(theirs)) >= least) == (theirs.shape, True)
    assert (mask == theirs).mean() >= 0.98
    indexes, counts = np.unique(mask, return_counts=True)
    listed = {each["index"]: round(each["share"] * mask.size) for each in entry["classes"]}
    assert listed == dict(zip(indexes, counts, strict=True))
    assert [*listed.values()] == sorted(counts, reverse=True)
    assert [each["label"] for each in entry["classes"]] == [labels and labels[i] for i in listed]
