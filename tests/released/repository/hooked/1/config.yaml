labels: [red, green, blue]
recipe: {size: 8, mode: squash, mean: 0, std: 1}
preprocess: hook.py
