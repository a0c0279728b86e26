"""Writes one second of a tone to standard output, as a WAV file."""

import io
import sys
import wave

import numpy as np


def tone(hertz, rate=16000):
    samples = 20000 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, rate, rate, "NONE", ""))
        clip.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


if __name__ == "__main__":
    sys.stdout.buffer.write(tone(float(sys.argv[1])))
