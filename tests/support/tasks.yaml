version: 1
recipe: imagenet
models:
  classes: {}
  boxes: {task: detection, labels: ["<b>left</b>", corner]}
  hooked-boxes: {task: detection, preprocess: idle_hook.py}
  crowd: {task: detection, labels: [a rather long name for a class, another]}
  masks: {task: segmentation}
  cutout: {task: segmentation, preprocess: ../../examples/segmentation/cutout.py}
  vectors: {task: embedding, recipe: {mean: 0, std: 1}}
  hooked-vectors: {task: embedding, recipe: {mean: 0, std: 1}, preprocess: idle_hook.py}
  raw: {task: raw}
