# What .ci/run and .ci/e2e share. ../shared/cluster stands in for Docker and for kind.
# shellcheck shell=bash

cluster=$(realpath ../shared)/cluster/cluster.sh
export CLUSTER_STATE=${CLUSTER_STATE:-$HOME/.cache/local-k8s}
tools=$HOME/.cache/pixrelay-ci-tools
seaweed=$HOME/.cache/pixrelay-ci-seaweed
PATH=$PATH:$tools/bin:$seaweed/bin
export HF_HUB_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1

logs=$(mktemp -d)
trap 'wait; "$cluster" down; rm -rf "$logs"' EXIT
trap 'exit 130' INT TERM

# stage NAME COMMAND...: runs the command, and prints how long it took.
stage() {
  local start=$SECONDS
  "${@:2}" || { echo "ci: $1 FAILED"; return 1; }
  echo "ci: $1 took $((SECONDS - start)) s, and ended at $SECONDS s"
}

# quiet_stage NAME COMMAND...: for stages that run side by side. Only a failure shows its output.
quiet_stage() { stage "$1" quietly "$@"; }
quietly() { "${@:2}" &>"$logs/$1" || { cat "$logs/$1"; return 1; }; }

# apt_install PROGRAM...: each comes in the package of its name.
apt_install() {
  type "$@" && return
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

# conda_install FOLDER PROGRAM PACKAGE...: does nothing if the folder has the program.
conda_install() { [[ -x $1/bin/$2 ]] || micromamba create -q -y -p "$1" -c conda-forge "${@:3}"; }

install_tools() {
  quiet_stage apt apt_install "$@"
  quiet_stage seaweed conda_install "$seaweed" weed seaweedfs=4.18
  quiet_stage tools conda_install "$tools" traefik kubernetes-helm=3.19.0 actionlint shellcheck traefik zizmor
}

# build TARGET BASE [BUILD_ARG]: runs one of make's image targets on localhost/BASE-base.
build() {
  quiet_stage "$1" make "$1" TAG=e2e MODEL=timm/resnet18.a1_in1k BUILDER="$cluster build" \
    BUILD_ARGS="--build-arg BASE_IMAGE=localhost/$2-base:local ${3:+--build-arg $3}"
}

# check_chart VENV
check_chart() {
  quiet_stage helm-3 make check-chart E2E_VENV="$1" HELM="$tools/bin/helm"
  quiet_stage helm-4 make check-chart E2E_VENV="$1" HELM="$CLUSTER_STATE/bin/helm"
  quiet_stage alerts-and-workflows make check-alerts check-workflows
}

# test_on_pods VENV PYTEST_ARG...
# This cluster's DNS caches nothing, so a rollout needn't wait for a cached answer to expire.
test_on_pods() {
  "$cluster" exec "$1/bin/pytest" --no-skips --allow-context=kubernetes-super-admin@kubernetes \
    --helm-set=predictor.minReadySeconds=0 "${@:2}"
}
