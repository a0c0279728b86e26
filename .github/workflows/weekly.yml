# The lock hides what a new release of a library does to those who install without it.
name: weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
  PIXRELAY_TEST_IMAGES: ${{ github.workspace }}/build/test-images

jobs:
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - target: test-oldest
            python: "3.11"
            # The oldest torch can't run a traced convolution on the meta device.
            args: -k 'not (test_a_program_moves_whole_and_once and (traced or frozen))'
          - { target: test-newest, python: "3.11" }
          - { target: test-newest, python: "3.13" }
          - { target: check-wheels, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # tests/released runs the released commit
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Both ends of the ranges come with CUDA builds of torch, which need the room.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: ./.github/actions/test-tools
      # The runner has no GPU, so those tests are deselected. Any other test that can't run fails.
      - run: make "$TARGET" ARGS="--no-skips -m 'not gpu' $MORE_ARGS"
        env:
          TARGET: ${{ matrix.target }}
          MORE_ARGS: ${{ matrix.args }}
