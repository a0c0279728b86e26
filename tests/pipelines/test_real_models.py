"""DETR then ResNet-50 beside a plain script, and tiles beside SAHI. `-s` shows the figures."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.ops import box_iou

from tests.examples.test_search import fifty_photos
from tests.imaging.pictures import encode, exif
from tests.pipelines.scenes import edges, upright
from tests.support.references import run_reference
from tests.support.requests import v1_raw
from tests.support.services import running, wait_until

pytestmark = pytest.mark.large
DETR, RESNET = "facebook/detr-resnet-50", "timm/resnet50.a1_in1k"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    (config := tmp_path_factory.mktemp("both") / "config.yaml").write_text(
        "models: {both: {pipeline: {detect: detr, then: resnet}}}"
    )
    models = f"--model=detr={DETR}", f"--model=resnet={RESNET}"
    with running("serve", *models, "--config", config, wait_for=None) as service:
        wait_until(lambda: service.status("/v2/health/ready") == 200, "two conversions", 400)
        yield service


def varied(paths):
    """Of every five, one is turned by its EXIF, and one is enlarged to 12 megapixels."""
    for index, path in enumerate(paths):
        image = Image.open(path).convert("RGB")
        if index % 5 == 1:
            scale = (12e6 / image.width / image.height) ** 0.5
            image = image.resize([round(side * scale) for side in image.size], Image.BICUBIC)
        is_turned = index % 5 == 0 or index % 10 == 1
        image = image.transpose(Image.ROTATE_90) if is_turned else image
        yield encode(image, "JPEG", quality=92, exif=exif(6 if is_turned else 1))


def overlaps(box, others):
    others = torch.tensor([[*each] for each in others], dtype=torch.float).reshape(-1, 4)
    return box_iou(torch.tensor([[*box]], dtype=torch.float), others)[0]


@torch.no_grad()
def test_each_box_gets_the_class_that_a_plain_script_gives_it(served, tmp_path):
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    detector = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    classifier = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier))

    def scores_of(photo, box):
        return classifier(transform(photo.crop(tuple(box)))[None])[0].softmax(0)

    for_our_box, for_its_own, unmatched = [], [], 0
    for file in varied(fifty_photos(tmp_path)):
        photo, (answer,) = upright(file), v1_raw(served, "both", file)
        outputs = detector(**processor(photo, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.5, [photo.size[::-1]])
        theirs = found["boxes"].clamp(torch.zeros(4), torch.tensor(photo.size * 2)).tolist()
        for entry in answer:
            top, shares = entry["classes"][0]["index"], overlaps(edges(entry), theirs)
            for_our_box.append(lead_over(top, scores_of(photo, edges(entry))))
            if len(theirs) and shares.max() > 0.9:
                for_its_own.append(lead_over(top, scores_of(photo, theirs[shares.argmax()])))
            else:
                unmatched += 1
    for what, leads in ("our boxes", for_our_box), ("the script's boxes", for_its_own):
        others = [round(lead, 4) for lead in leads if lead]
        print(f"\n{what}: {len(others)} of {len(leads)} differ, where its class leads by {others}")
    print(f"{unmatched} boxes are not among the script's")
    assert len(for_our_box) >= 50
    assert for_our_box.count(0) >= 0.98 * len(for_our_box)
    assert unmatched <= 0.1 * len(for_our_box)


def lead_over(ours, scores):
    return float(scores.max() - scores[ours])


def mosaics(paths):
    """Twelve photos side by side, so that tiles cut many objects."""
    for start in range(0, len(paths) - 11, 12):
        mosaic = Image.new("RGB", (1800, 1200))
        for index, path in enumerate(paths[start : start + 12]):
            mosaic.paste(Image.open(path).resize((450, 400)), (index % 4 * 450, index // 4 * 400))
        yield mosaic


def test_tiled_boxes_are_sahis(served, tmp_path):
    files = [tmp_path / f"mosaic-{index}.png" for index in range(4)]
    for file, mosaic in zip(files, mosaics(fifty_photos(tmp_path)), strict=True):
        mosaic.save(file)
    script = Path(__file__).with_name("by_sahi.py")
    by_sahi = run_reference(script, DETR, 640, 0.5, *files, folder=tmp_path)
    matched = {"SAHI's": [], "our": []}
    for file, theirs in zip(files, by_sahi, strict=True):
        (answer,) = v1_raw(served, "detr", file.read_bytes(), "?tile=640&top_k=1000")
        ours = [(entry["label"], entry["score"], edges(entry)) for entry in answer]
        for whose, one, other in ("SAHI's", theirs, ours), ("our", ours, theirs):
            for label, _, box in (each for each in one if each[1] > 0.7):
                alike = [each for name, _, each in other if name == label]
                matched[whose].append(bool((overlaps(box, alike) > 0.9).any()))
    for whose, found in matched.items():
        print(f"\n{sum(found)} of {whose} {len(found)} boxes above 0.7 are matched")
    for found in matched.values():
        assert sum(found) >= 0.95 * len(found) > 20
