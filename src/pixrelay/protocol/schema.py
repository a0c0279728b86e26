"""Pieces of an OpenAPI document."""

from typing import Any

Json = dict[str, Any]
INTEGER, NUMBER, STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}
LABEL = {"type": ["string", "null"]}
_TYPES: dict[type, str] = {bool: "boolean", int: "integer", float: "number"}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array_of(items: Json, size: int = -1) -> Json:
    bounds = {"minItems": size, "maxItems": size} if size >= 0 else {}
    return {"type": "array", "items": items, **bounds}


def with_optional(schema: Json, **properties: Json) -> Json:
    return schema | {"properties": schema["properties"] | properties}


KEYPOINTS = array_of(record(name=STRING, x=NUMBER, y=NUMBER, score=NUMBER))


def query_parameter(name: str, description: str, default: float, **bounds: int) -> Json:
    schema = {"type": _TYPES[type(default)], "default": default}
    return optional_parameter(name, description, schema | bounds)


def optional_parameter(name: str, description: str, schema: Json) -> Json:
    """A parameter with no default, for which leaving it out differs from any value."""
    return {"name": name, "in": "query", "description": description, "schema": schema}
