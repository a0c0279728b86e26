import io

import numpy as np
from PIL import Image


class Preprocess:
    def preprocess(self, body, state, collect_custom_statistics_fn=None):
        image = Image.open(io.BytesIO(body)).convert("L").resize((8, 8))
        return np.array([np.array(image) / 255])

    def postprocess(self, data, state, collect_custom_statistics_fn=None):
        digit = int(data.argmax())
        if collect_custom_statistics_fn:
            collect_custom_statistics_fn({"digit": str(digit)})
        return {"digit": digit}
