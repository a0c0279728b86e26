import io
import wave

import numpy as np


class Preprocess:
    def preprocess(self, body, state, collect_custom_statistics_fn=None):
        with wave.open(io.BytesIO(body)) as clip:
            if clip.getsampwidth() != 2:
                raise ValueError("send 16-bit PCM")
            state["rate"] = clip.getframerate()
            frames = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
            return frames.reshape(-1, clip.getnchannels()).mean(axis=1) / 32768

    def postprocess(self, data, state, collect_custom_statistics_fn=None):
        return {"hertz": round(data.item() * state["rate"])}
