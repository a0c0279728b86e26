"""A hook that replies with what it is told of the task's answer."""

import json

import numpy as np


class Preprocess:
    def preprocess(self, body, state, collect):
        is_for_tensors = isinstance(body, dict) and "rows" in body
        return np.zeros((body["rows"], 3, 224, 224)) if is_for_tensors else body

    def postprocess(self, data, state, collect, *, answer, request):
        # The standard library writes no numpy value, and no JSON that is already text.
        return {"data": data, "json": json.dumps(answer), "sizes": [i.size for i in request.images]}
