version: 1
models:
  classes: {}
  boxes: {recipe: imagenet, task: detection, labels: ["<b>left</b>", corner]}
  hooked-boxes: {recipe: imagenet, task: detection, preprocess: idle_hook.py}
  answered-classes: {preprocess: answer_hook.py}
  answered-boxes:
    {recipe: imagenet, task: detection, labels: ["<b>left</b>", corner], preprocess: answer_hook.py}
  figures: {recipe: imagenet, task: detection, labels: [person, child]}
  # A pipeline's models may have no hook, and some tests' transformers give one to the others.
  finder: {recipe: imagenet, task: detection, labels: ["<b>left</b>", corner]}
  namer: {}
  named: {pipeline: {detect: finder, then: namer}}
  answered-named: {pipeline: {detect: finder, then: namer}, preprocess: answer_hook.py}
  embedded: {pipeline: {detect: finder, then: vectors}}
  crowd: {recipe: imagenet, task: detection, labels: [a rather long name for a class, another]}
  masks: {task: segmentation}
  cutout: {task: segmentation, preprocess: ../../examples/segmentation/cutout.py}
  vectors: {task: embedding, recipe: {mean: 0, std: 1}}
  hooked-vectors: {task: embedding, recipe: {mean: 0, std: 1}, preprocess: idle_hook.py}
  raw: {recipe: imagenet, task: raw}
