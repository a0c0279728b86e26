name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
  PIXRELAY_TEST_IMAGES: ${{ github.workspace }}/build/test-images

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # tests/released runs the released commit
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: ./.github/actions/test-tools
      # pip's default torch is built for CUDA, and would take half of the runner's disk.
      - name: Install, with the images' build of torch
        run: make install TORCH_INDEX_URL="${TORCH_INDEX_URL:-$(sed -n 's/^ARG TORCH_INDEX_URL=//p' predictor/Dockerfile)}"
      - run: make lint
      # The runner has no GPU, so those tests are deselected. Any other test that can't run fails.
      - run: make test ARGS="--no-skips -m 'not large and not gpu'"
      - run: make test-large ARGS=--no-skips

  chart:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      matrix:
        helm: [v3.19.0, v4.2.0]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
        with:
          version: ${{ matrix.helm }}
      - run: sudo apt-get update && sudo apt-get install --no-install-recommends -y prometheus
      - run: make check-chart check-alerts

  workflows:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: pipx install zizmor
      - run: make check-workflows
