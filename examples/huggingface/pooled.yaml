version: 1
outputs:
  - {name: pooler_output, shape: [-1, 384]}
