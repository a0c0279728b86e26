version: 1
inputs:
  - name: flowers
    dtype: float32
    shape: [-1, 4]
outputs:
  - name: species
    dtype: int64
    shape: [-1]
