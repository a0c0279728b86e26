version: 1
models:
  colours:
    labels: ["<img src=x onerror=alert(1)>", green, blue, yellow, cyan, magenta, black, white]
  rows:
    task: raw
  table:
    inputs: [{name: "<b>[x](y)", shape: [-1, 4]}]
  tokens:
    inputs:
      - {name: ids, dtype: INT64, shape: [-1, -1]}
      - {name: mask, dtype: BOOL, shape: [-1, -1]}
  weighed:
    recipe: {}
    inputs:
      - {name: images, shape: [-1, 3, 224, 224]}
      - {name: weight, shape: [-1, 1]}
  digits:
    recipe: imagenet
    inputs: [{shape: [-1, 1, 8, 8]}]
    labels: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
