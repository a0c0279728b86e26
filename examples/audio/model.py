import torch

from pixrelay import TensorSpec


class Pitch(torch.nn.Module):
    """The loudest frequency of each clip, in cycles a sample. Clips may have any length."""

    input_specs = (TensorSpec("FP32", [-1, -1], name="samples"),)

    def forward(self, samples):
        spectrum = torch.fft.rfft(samples - samples.mean(1, keepdim=True)).abs()
        return spectrum.argmax(1) / samples.shape[1]
