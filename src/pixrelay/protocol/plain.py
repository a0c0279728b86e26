"""JSON as a user's own code expects it: with lists, where our codecs make arrays."""

import json
from typing import Any

from pixrelay.protocol import jsontext


def plain_json(text: bytes) -> Any:
    jsontext.loads(text)  # for its limits and its messages
    return json.loads(text)
