version: 1
recipe: imagenet
models:
  boxes: {task: detection, labels: ["<b>left</b>", corner]}
  masks: {task: segmentation}
  cutout: {task: segmentation, preprocess: ../../examples/segmentation/cutout.py}
  vectors: {task: embedding, recipe: {mean: 0, std: 1}}
  raw: {task: raw}
