"""The bodies of OpenAI's and Hugging Face's routes, as JSON Schema, with examples."""

from collections.abc import Sequence

from pixrelay.fronts.http.openapi_bodies import SAMPLE_TEXT, Bodies, any_of, content, sample_image
from pixrelay.imaging.geometry import EDGES
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.openai import ENCODINGS, MODALITIES
from pixrelay.protocol.schema import (
    INTEGER,
    KEYPOINTS,
    NUMBER,
    STRING,
    Json,
    array_of,
    record,
    with_optional,
)

_STRINGS = any_of([STRING, array_of(STRING)])
_VECTOR = array_of(NUMBER)
_PNG = {**STRING, "description": "A black-and-white PNG, in base64."}
_TASK_ANSWERS = {
    "classification": array_of(record(label=STRING, score=NUMBER)),
    "detection": array_of(
        with_optional(
            record(label=STRING, score=NUMBER, box=record(**dict.fromkeys(EDGES, INTEGER))),
            mask=_PNG,
            keypoints=KEYPOINTS,
        )
    ),
    "segmentation": array_of(record(label=STRING, score={"type": "null"}, mask=_PNG)),
    "embedding": _VECTOR,
}

EMBEDDINGS_REPLY = record(
    object={"const": "list"},
    data=array_of(
        record(object={"const": "embedding"}, index=INTEGER, embedding=any_of([_VECTOR, STRING]))
    ),
    model=STRING,
    usage=record(prompt_tokens=INTEGER, total_tokens=INTEGER),
)
OPENAI_ERROR = record(error=record(message=STRING, type=STRING, code=STRING))


def embeddings_request(models: Sequence[ModelInfo]) -> Json:
    examples: Json = {}
    for info in models:
        if (
            info.task == "embedding"
            and info.recipe
            and len(info.inputs) < 2
            and not info.has_custom_io
        ):
            image = f"data:image/png;base64,{sample_image()}"
            examples[f"{info.name}: image"] = {"model": info.name, "input": image}
            if info.text_tower:
                examples[f"{info.name}: text"] = {"model": info.name, "input": SAMPLE_TEXT}
    fields = {
        "model": (STRING, "`NAME` or `NAME/VERSION`. A server's only model needs none."),
        "input": (_STRINGS, "Texts, or images as `data:image/...` URIs."),
        "encoding_format": ({"enum": ENCODINGS}, "`base64` is of little-endian float32."),
        "dimensions": (INTEGER, "Only the model's own."),
        "modality": ({"enum": MODALITIES}, "Infinity's. With `image`, every input is one."),
        "messages": (array_of({"type": "object"}), "vLLM's: one `image_url` or `text` part."),
    }
    properties = {name: {**schema, "description": text} for name, (schema, text) in fields.items()}
    return content({"type": "object", "properties": properties}, examples, files=False)


def task_request(info: ModelInfo, bodies: Bodies) -> Json:
    examples: Json = {} if info.has_custom_io else {"image": {"inputs": sample_image()}}
    if examples and info.text_tower and info.task == "embedding":
        examples["text"] = {"inputs": SAMPLE_TEXT}
    inputs = {**_STRINGS, "description": "Images in base64, or texts for a two-tower model."}
    return content(bodies.with_options(record(inputs=inputs)), examples, files=True)


def task_reply(info: ModelInfo) -> Json:
    if info.has_custom_io or not (answer := _TASK_ANSWERS.get(info.task)):
        return {}
    one = any_of([answer, _TASK_ANSWERS["classification"]]) if info.text_tower else answer
    return any_of([one, {**array_of(one), "description": "For a list of inputs."}])
