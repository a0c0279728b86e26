"""Builds a member of the sweep, and asks its own library about the photos."""

import warnings

import numpy as np
import torch
import transformers

from tests.sweep import classifiers, pipelines
from tests.sweep.comparing import Built, photos, shifted


def members():
    return [*classifiers.members(), *pipelines.members()]


def built(member, folder):
    """Or why its library can't run it."""
    _settle()
    try:
        with torch.no_grad():
            if member[0] not in pipelines.MAPPINGS:
                return _classifier(member, folder)
            pipelines.build(*member, folder, photos()[0].reduce(2))
            return Built(("--model", folder))
    except ImportError as error:
        return f"its library can't build it: {' '.join(str(error).split())[:80]}"
    except pipelines.NoPipelineError as error:
        return str(error)


def _settle():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def _classifier(member, folder):
    """These have their published sizes, so they get one photo."""
    photo = photos()[0]
    flags, logits_of = classifiers.build(*member, folder, photo)

    def answer(picture):
        row = logits_of(picture)[0].double()
        is_normalised = row.min() >= 0 and abs(row.sum() - 1) < 1e-5
        logs = row.log() if is_normalised else row.log_softmax(0)
        return {"classification": dict(zip(classifiers.LABELS, logs.tolist(), strict=True))}

    if member[1].startswith("ShieldGemma2"):  # it needs a text too
        return Built(flags)
    return Built(flags, [(answer(photo), answer(shifted(photo)))])


def pipelines_answers(member, folder):
    _settle()
    task, name = member
    model = getattr(transformers, name).from_pretrained(folder)
    pipeline = pipelines.pipeline_of(task, model, folder)

    def answer(picture):
        """For each task that it may be served with."""
        outputs = pipeline.forward(pipeline.preprocess(picture))
        if task == "image-segmentation":
            return {"segmentation": _mask(pipeline.postprocess(outputs))}
        raw = {k: v.numpy().copy() for k, v in outputs.items() if isinstance(v, torch.Tensor)}
        if task == "object-detection":
            raw.pop("target_size")
            return {"raw": raw, "detection": _boxes(pipeline, outputs)}
        answers = {"raw": raw, "shuffles": name == "ViTMAEModel"}
        if "pooler_output" in outputs:
            answers["embedding"] = np.ravel(pipeline.postprocess(outputs, pool=True))
        return answers

    return [(answer(photo), answer(shifted(photo))) for photo in photos()]


def _mask(segments):
    return sum(
        classifiers.LABELS.index(each["label"]) * (np.asarray(each["mask"]) > 0)
        for each in segments
    ).astype(np.uint8)


def _boxes(pipeline, outputs):
    try:
        return pipeline.postprocess(outputs, threshold=0)
    except (ImportError, AttributeError):  # PP-DocLayout's later two; they must then give no boxes
        return None
