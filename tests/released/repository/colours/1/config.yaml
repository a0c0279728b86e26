version: 1
labels: labels.txt
recipe: {size: 8, mode: squash, mean: 0, std: 1}
