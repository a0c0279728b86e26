import torch


class Colours(torch.nn.Module):
    """Scores six hues. Its weights come from the archive's state dict."""

    def __init__(self):
        super().__init__()
        self.scores = torch.nn.Linear(3, 6, bias=False)

    def forward(self, images):
        return self.scores(images.mean((2, 3)))
