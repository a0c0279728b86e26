name: e2e

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}

jobs:
  e2e:
    # The runner comes with docker, kind, minikube and kubectl.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {cluster: kind, helm: v4.2.0}
          - {cluster: minikube, helm: v3.19.0}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # the tests upgrade from the released commit
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: azure/setup-helm@v4
        with:
          version: ${{ matrix.helm }}
      - uses: ./.github/actions/test-tools
      - run: make e2e CLUSTER=${{ matrix.cluster }} ARGS=--no-skips
