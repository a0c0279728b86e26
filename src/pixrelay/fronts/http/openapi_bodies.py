"""One model's request and reply bodies, as JSON Schema, with examples that it accepts."""

import io
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pybase64
from PIL import Image

from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import ANSWERS_OUTPUT
from pixrelay.protocol.schema import STRING, Json, array_of, record, with_optional
from pixrelay.resolver.pipelines import ANSWER_KEYS
from pixrelay.tasks import TASK_CLASSES, parameters_of, task_of
from pixrelay.tasks.zero_shot import ZeroShot
from pixrelay.tensors import DTYPES, FLOATS

_LARGEST_EXAMPLE = 1024  # numbers; a page with an image's worth of them would be of no use
_FREE_SIZE = 16  # in an example, of a free dimension other than the first
SAMPLE_TEXT = "a red square"
_FILE = {"type": "string", "format": "binary"}
_ANSWERS = TensorSpec("BYTES", [-1], name=ANSWERS_OUTPUT)
_OUTPUTS = "The model's outputs by name, or `answers` for each image's answer as JSON."


def any_of(schemas: Sequence[Json]) -> Json:
    return {} if not schemas else schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


_IMAGE = record(b64={**STRING, "description": "An image file, in base64."})


def _nested(spec: TensorSpec) -> Json:
    kinds = {"BYTES": "string", "BOOL": "boolean", **dict.fromkeys(FLOATS, "number")}
    schema: Json = {"type": kinds.get(spec.dtype, "integer")}
    for size in reversed(spec.shape):
        schema = array_of(schema, size)
    return {**(schema if spec.enforce_shape else {}), "description": f"{spec.name}: {spec}"}


def _whole(specs: Sequence[TensorSpec]) -> Json:
    return record(**{spec.name: _nested(spec) for spec in specs})


def _v2_tensor(spec: TensorSpec) -> Json:
    shape = array_of({"type": "integer"}, len(spec.shape) if spec.enforce_shape else -1)
    fields = record(name=STRING, datatype={"enum": list(DTYPES)}, shape=shape, data=array_of({}))
    return {**fields, "title": f"{spec.name}: {spec}"}


@cache
def sample_image() -> str:
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, "PNG")
    return pybase64.b64encode_as_string(file.getvalue())


def _sample(spec: TensorSpec) -> Any:
    """None if there is no small one."""
    shape = [size if size >= 0 else _FREE_SIZE if i else 1 for i, size in enumerate(spec.shape)]
    if spec.dtype == "BYTES" or math.prod(shape) > _LARGEST_EXAMPLE:
        return None
    # As an integer, zero is the one value that is a valid index into any table.
    return np.full(shape, 0.5 if spec.dtype in FLOATS else False if spec.dtype == "BOOL" else 0)


def _v2_input(spec: TensorSpec, sample: Any) -> Json:
    data = sample.ravel().tolist()
    return {"name": spec.name, "datatype": spec.dtype, "shape": sample.shape, "data": data}


def content(schema: Json, examples: Json, *, files: bool) -> Json:
    """JSON comes first where it has an example, since a viewer opens on the first."""
    as_json: Json = {"schema": schema}
    if examples:
        as_json["examples"] = {name: {"value": value} for name, value in examples.items()}
    uploads = {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": record(file=_FILE)},
    }
    first = {"application/json": as_json} if examples else {}
    return {**first, **(uploads if files else {}), "application/json": as_json}


def _answer_of(info: ModelInfo) -> Json | None:
    schema = task_of(info).schema
    if not (schema and info.pipeline):
        return schema
    of_crop = {key: TASK_CLASSES[task].schema or {} for task, key in ANSWER_KEYS.items()}
    return array_of(with_optional(schema["items"], **of_crop))


class Bodies:
    """A model's bodies. Only a hook knows what it reads, so none of the examples is for a hook."""

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._images = info.takes_photos and not info.has_custom_io
        self.takes_files = info.has_custom_io or (self._images and len(info.inputs) < 2)
        self._answer = _answer_of(info) if self._images else None
        self.options = parameters_of(info) if info.has_custom_io or info.takes_photos else []
        self.note = "- An image file may stand in for the first input." if self._images else ""
        if info.has_custom_io:
            self.note = "- The model's own code reads each file or JSON value and makes its answer."
        samples = {spec: _sample(spec) for spec in info.inputs}
        self._tensors = samples if all(s is not None for s in samples.values()) else {}
        if info.takes_photos and info.inputs and -1 in info.inputs[0].shape[-3:]:
            self._tensors = {}  # no size but the recipe's is known to work
        self._companions = dict(list(samples.items())[1:])
        self._has_image_example = self._images and all(
            sample is not None for sample in self._companions.values()
        )

    def v1_request(self) -> Json:
        specs, examples, schemas = self._info.inputs, {}, []
        if self._has_image_example:
            image: Json = {"b64": sample_image()}
            if rows := {spec.name: s[0].tolist() for spec, s in self._companions.items()}:
                image = {specs[0].name: image, **rows}
            examples["image"] = {"instances": [image]}
            schemas.append(record(instances=array_of({"type": "object"} if rows else _IMAGE)))
        if self._images and self._info.text_tower:
            examples["text"] = {"instances": [{"text": SAMPLE_TEXT}]}
            schemas.append(record(instances=array_of(record(text=STRING))))
        if self._info.has_custom_io or not specs:
            schemas.append(record(instances=array_of({})))
        key = "instances" if len(specs) == 1 and specs[0].shape else "inputs"
        if specs:
            schemas.append(record(**{key: self._bare_schema(specs)}))
        if self._tensors:
            examples["tensor"] = {key: self._bare_example()}
        return content(
            any_of(list(map(self.with_options, schemas))), examples, files=self.takes_files
        )

    def v1_reply(self) -> Json:
        outputs = self._info.outputs
        if self._info.has_custom_io or len(outputs) != 1:
            return record(predictions={})
        answers = [array_of(self._answer)] if self._answer else []
        if self._info.pipeline:  # it takes no tensors, so it gives none
            return record(predictions=any_of(answers))
        if self._info.text_tower:  # with candidate_labels
            answers.append(array_of(ZeroShot.schema or {}))
        return record(predictions=any_of([*answers, _nested(outputs[0])]))

    def v2_request(self) -> Json:
        specs, examples = self._info.inputs, {}
        tensors = [_v2_tensor(spec) for spec in specs]
        if self._images or self._info.has_custom_io:
            files = TensorSpec("BYTES", [-1], name=specs[0].name if specs else "input-0")
            tensors.append(_v2_tensor(files))
            if self._has_image_example:
                samples = {files: np.array([sample_image()]), **self._companions}
                examples["image"] = {"inputs": [_v2_input(*pair) for pair in samples.items()]}
        if self._tensors:
            examples["tensor"] = {"inputs": [_v2_input(*pair) for pair in self._tensors.items()]}
        schema = self.with_options(record(inputs=array_of(any_of(tensors))))
        schema["properties"]["outputs"] = {
            **array_of(record(name=STRING)),
            "description": _OUTPUTS,
        }
        return content(schema, examples, files=False)

    def v2_reply(self) -> Json:
        specs = self._info.outputs
        outputs = any_of(
            [_v2_tensor(spec) for spec in dict.fromkeys([*specs, _ANSWERS])] if specs else []
        )
        return record(model_name=STRING, id=STRING, outputs=array_of(outputs))

    def bare_request(self) -> Json:
        if self._info.has_custom_io or not self._info.inputs:
            return content({}, {}, files=True)
        examples: Json = {"image": {"b64": sample_image()}} if self.takes_files else {}
        if self._tensors:
            examples["tensor"] = self._bare_example()
        schemas = [*([_IMAGE] if self.takes_files else []), self._bare_schema(self._info.inputs)]
        return content(any_of(schemas), examples, files=self.takes_files)

    def bare_reply(self) -> Json:
        outputs = self._info.outputs
        if self._info.has_custom_io or len(outputs) != 1:
            return {}
        if self._info.pipeline and self._answer:
            return self._answer
        rows = _nested(outputs[0])
        if not self._images:
            return rows
        return any_of([self._answer or {"description": "Its row."}, rows])

    def with_options(self, envelope: Json) -> Json:
        options = {o["name"]: o["schema"] | {"description": o["description"]} for o in self.options}
        parameters = {"parameters": {"type": "object", "properties": options}} if options else {}
        return {**envelope, "properties": envelope["properties"] | parameters}

    def _bare_schema(self, specs: Sequence[TensorSpec]) -> Json:
        return _nested(specs[0]) if len(specs) == 1 and specs[0].shape else _whole(specs)

    def _bare_example(self) -> Any:
        first, *others = self._tensors.values()
        if first.ndim and not others:
            return first.tolist()
        return {spec.name: sample.tolist() for spec, sample in self._tensors.items()}
