"""A handler that reports what it was given, or does as the `do` field says."""

import os
import time
from pathlib import Path

from helper import NAME
from PIL import Image
from ts.utils.util import PredictionException

Image.MAX_IMAGE_PIXELS = None


def described(value):
    return {"bytes": value.decode("latin-1")} if isinstance(value, bytearray) else value


class Probe:
    def initialize(self, context):
        self.note = Path("note.txt").read_text()

    def handle(self, data, context):
        context.metrics.add_counter("Rows", len(data))
        results = [self.one(row, index, context, len(data)) for index, row in enumerate(data)]
        return [] if any(row.get("do") == b"drop" for row in data) else results

    def one(self, row, index, context, batch):
        match row.get("do"):
            case b"refuse" | "refuse":
                raise PredictionException("not today", 418)
            case b"crash":
                raise KeyError("lost")
            case b"text":
                return "naïve"
            case b"object":
                return object()
            case b"status":
                context.set_response_status(int(row["code"]), "", index)
                context.set_response_header(index, "X-Note", row.get("note", b"hi").decode())
                context.set_response_content_type(index, "text/csv")
                return b"\xff,\x00"
            case b"wait":
                Path(row["until"].decode() + ".started").touch()
                while not Path(row["until"].decode()).exists():
                    time.sleep(0.01)
        return {
            "row": {name: described(value) for name, value in row.items()},
            "tenant": context.get_request_header(index, "X-Tenant"),
            "headers": context.get_all_request_header(index),
            "id": context.get_request_id(index),
            "batch": batch,
            "about": [NAME, self.note, context.model_name, context.model_yaml_config["greeting"]],
            "guards": [Image.MAX_IMAGE_PIXELS is not None, os.environ["ORT_DISABLE_TELEMETRY"]],
        }
