version: 1
task: segmentation
models:
  cutout:
    preprocess: cutout.py
