version: 1
models:
  classes: {}
  boxes: {recipe: imagenet, task: detection, labels: ["<b>left</b>", corner]}
  hooked-boxes: {recipe: imagenet, task: detection, preprocess: idle_hook.py}
  crowd: {recipe: imagenet, task: detection, labels: [a rather long name for a class, another]}
  masks: {task: segmentation}
  cutout: {task: segmentation, preprocess: ../../examples/segmentation/cutout.py}
  vectors: {task: embedding, recipe: {mean: 0, std: 1}}
  hooked-vectors: {task: embedding, recipe: {mean: 0, std: 1}, preprocess: idle_hook.py}
  raw: {recipe: imagenet, task: raw}
