"""A class in ClearML's style, for the model `tiny`. The body says what it should do."""

import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


class Preprocess:
    def load(self, local_file_name):
        return f"loaded {local_file_name and Path(local_file_name).name}"

    def unload(self):
        print("unloaded")

    def preprocess(self, body, state, collect_custom_statistics_fn=None):
        assert not state
        state["asked"] = asked = body if isinstance(body, dict) else {"opening": body[:4].hex()}
        if isinstance(body, bytes) and body.startswith(b"\x89PNG"):
            asked = {"rgb": Image.open(io.BytesIO(body)).getpixel((0, 0))}
        if "until" in asked:
            Path(asked["until"] + ".started").touch()
            while not Path(asked["until"]).exists():
                time.sleep(0.01)
        if asked.get("fail") == "preprocess":
            raise ValueError("no good")
        if asked.get("fail") == "exit":
            raise SystemExit(3)
        if "give" in asked:
            return asked["give"]
        pixel = (np.array(asked.get("rgb", (0, 0, 0))) / 255 - MEAN) / STD
        return np.broadcast_to(pixel[:, None, None], (3, 224, 224))

    async def postprocess(self, data, state, collect_custom_statistics_fn=None):
        if state["asked"].get("fail") == "postprocess":
            raise KeyError("lost")
        if state["asked"].get("fail") == "json":
            return object()
        data -= data.max()
        collect_custom_statistics_fn({"colour": f"#{data.argmax()}", "spread": -data.min()})
        return {"colour": data.argmax(), "asked": state["asked"], "model": self._model}
