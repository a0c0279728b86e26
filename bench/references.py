"""The right answer to each workload, from the model's own library."""

import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

from bench.apis import Answer
from bench.peers import common
from bench.workloads import DINOV2, PHOTO, SHELF_PHOTO, SIGLIP, TEXT, Workload


@torch.no_grad()
def right_answer(workload: Workload) -> Answer:
    model = workload.model
    if model == SIGLIP:
        return _siglips_vector(workload)
    if model.is_seeded:
        image = to_tensor(Image.open(workload.file))
        detector = _seeded_faster_rcnn(model.spec.partition(":")[2], image)
        torch.save(detector.state_dict(), model.weights)
        return int(detector([image])[0]["labels"][0])
    if model.spec.startswith("timm/"):
        module = timm.create_model(f"hf-hub:{model.spec}", pretrained=True)
        torch.save(module.state_dict(), model.weights)
    seen = PHOTO if workload.file == SHELF_PHOTO else workload.file  # what each box holds
    batch = common.to_tensor(seen.read_bytes(), model.name)[None]
    scores, classes = common.top5(common.load_model(model.name, model.weights), batch, model.name)
    return scores[0].tolist() if model == DINOV2 else int(classes[0, 0])


def _siglips_vector(workload: Workload) -> list[float]:
    model = transformers.AutoModel.from_pretrained(workload.model.spec)
    processor = transformers.AutoProcessor.from_pretrained(workload.model.spec)
    if workload.file == TEXT:
        tokens = processor(
            text=[TEXT.read_text().strip()], padding="max_length", return_tensors="pt"
        )
        return model.text_model(**tokens).pooler_output[0].tolist()
    pixels = processor(images=Image.open(workload.file), return_tensors="pt")
    return model.vision_model(**pixels).pooler_output[0].tolist()


def _seeded_faster_rcnn(name: str, image: torch.Tensor) -> torch.nn.Module:
    """Like a trained one, it keeps 1,000 proposals, and finds a few boxes in the image."""

    def spread_scores(layer: torch.nn.Linear, arguments: tuple[torch.Tensor]) -> None:
        deviation, mean = torch.std_mean(arguments[0] @ layer.weight.T, 0)
        layer.weight *= 3 / deviation[:, None]
        layer.bias[:] = -3 * mean / deviation
        layer.weight[0], layer.bias[0] = 0, 11  # the background

    torch.manual_seed(0)
    detector = torchvision.models.get_model(name, weights_backbone=None).eval()
    for key, layer in detector.backbone.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1  # it takes the image's statistics
            layer.weight *= 0.2 if key.endswith("bn3") else 1  # or each block would magnify noise
    with detector.roi_heads.box_predictor.cls_score.register_forward_pre_hook(spread_scores):
        detector([image])
    return detector.eval()
