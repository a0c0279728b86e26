"""Pieces of an OpenAPI document."""

from typing import Any

Json = dict[str, Any]
INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array_of(items: Json, size: int = -1) -> Json:
    bounds = {"minItems": size, "maxItems": size} if size >= 0 else {}
    return {"type": "array", "items": items, **bounds}


def query_parameter(name: str, description: str, default: bool | int, **bounds: int) -> Json:
    schema = {"type": "boolean" if isinstance(default, bool) else "integer", "default": default}
    return {"name": name, "in": "query", "description": description, "schema": schema | bounds}
