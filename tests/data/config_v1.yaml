# Version 1 of the config file, with every key. Later releases must read it as it is: never edit it.
version: 1
task: raw
models:
  photos:
    task: classification
    labels: [no, 007, 1.50]
    recipe:
      size: [32, 48]
      mode: pad
      resize: 48
      rounding: down
      interpolation: bicubic
      channels: BGR
      layout: HWC
      scale: 1
      mean: [1, 2, 3]
      std: 5e-1
      background: [0, 0, 9]
      upright: false
  table:
    inputs:
      - {name: numbers, sample: [[1.5, 2, 3]]}
      - {name: ids, dtype: int64, shape: [-1], enforce_dtype: false}
    outputs:
      - {dtype: FP16, shape: [-1, 2], enforce_shape: no}
