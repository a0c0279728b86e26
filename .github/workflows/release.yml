name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yml

  e2e:
    uses: ./.github/workflows/e2e.yml

  publish:
    needs: [checks, e2e]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
      packages: write
    env:
      IMAGE_REGISTRY: ${{ vars.IMAGE_REGISTRY }}
      TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
        with:
          cache-binary: false
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "${IMAGE_REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login "${IMAGE_REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: make release TAG="${GITHUB_REF_NAME#v}" PLATFORMS=linux/amd64,linux/arm64
