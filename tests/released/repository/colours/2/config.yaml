labels: [blue, green, red]
recipe: {size: 8, mode: squash, mean: 0.5, std: 0.5, channels: BGR}
