name: test-tools
description: Installs the programs and images that tests need. The runner already has Chromium and conda.

runs:
  using: composite
  steps:
    - name: Install the programs
      shell: bash
      run: |
        sudo apt-get update
        sudo apt-get install --no-install-recommends -y prometheus wrk
        "$CONDA/bin/conda" create -q -y -p "$RUNNER_TEMP/tools" --override-channels -c conda-forge seaweedfs=4.18 traefik
        sudo ln -s "$RUNNER_TEMP"/tools/bin/{weed,traefik} /usr/local/bin/
    - name: Download the public image suites
      shell: bash
      run: |
        python -m pip install --quiet -c requirements-lock.txt numpy
        python "$GITHUB_ACTION_PATH/fetch_images.py" build/test-images
