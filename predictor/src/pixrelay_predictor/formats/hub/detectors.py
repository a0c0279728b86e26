"""Finds a transformers detector's box layout, by comparing ours with its own post-processing."""

from typing import Any

import numpy as np
import torch

from pixrelay.settings import BoxLayout
from pixrelay.tasks.box_layouts import LAYOUTS

_LAYOUTS: tuple[BoxLayout, ...] = ("detr", "detr_sigmoid")
_COMPARED = 3  # of the best boxes


def box_layout_of(model: Any, processor: Any, shape: tuple[int, ...]) -> BoxLayout | None:
    """Returns None if the model doesn't encode its boxes as the DETR family does."""
    with torch.no_grad():
        outputs = model(pixel_values=torch.zeros(1, *shape))
        if {"logits", "pred_boxes"} <= outputs.keys():
            random = torch.Generator().manual_seed(0)
            outputs.logits.normal_(generator=random)
            outputs.pred_boxes.uniform_(0.3, 0.5, generator=random)
            rows = outputs.logits[0].numpy().copy(), outputs.pred_boxes[0].numpy().copy()
            (found,) = processor.post_process_object_detection(outputs, 0.0, [(1, 1)])
            theirs = _best(*(found[key].numpy() for key in ("boxes", "scores", "labels")))
            for layout in _LAYOUTS[rows[0].shape[1] < 2 :]:
                ours = _best(*LAYOUTS[layout].read(*rows))
                if ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-5):
                    return layout
    return None


def _best(boxes: Any, scores: Any, classes: Any) -> Any:
    return np.column_stack([boxes, scores, classes])[np.argsort(-scores)[:_COMPARED]]
