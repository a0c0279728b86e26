models:
  shelf: {task: detection, labels: [item], recipe: {size: 320, mode: squash}}
  m: {pipeline: {detect: shelf, then: species}}
