class Preprocess:
    def preprocess(self, body, state, collect):
        state["size"] = len(body)
        return body["image"] if isinstance(body, dict) else body

    def postprocess(self, data, state, collect):
        return {"best": data.argmax(), **state}
