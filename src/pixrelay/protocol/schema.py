"""Pieces of an OpenAPI document."""

from typing import Any

Json = dict[str, Any]


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def array_of(items: Json, size: int = -1) -> Json:
    bounds = {"minItems": size, "maxItems": size} if size >= 0 else {}
    return {"type": "array", "items": items, **bounds}


def query_parameter(name: str, description: str, **schema: Any) -> Json:
    return {"name": name, "in": "query", "description": description, "schema": schema}
