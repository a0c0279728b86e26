import torch


class Iris(torch.nn.Module):
    """The species whose average flower is nearest: 0 setosa, 1 versicolor, 2 virginica."""

    def __init__(self):
        super().__init__()
        # Sepal length and width, then petal length and width, in cm: the means of Fisher's data.
        means = [[5.01, 3.43, 1.46, 0.25], [5.94, 2.77, 4.26, 1.33], [6.59, 2.97, 5.55, 2.03]]
        self.register_buffer("means", torch.tensor(means))

    def forward(self, flowers):
        return (flowers[:, None] - self.means).square().sum(2).argmin(1)
