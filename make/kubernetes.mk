BUILDER ?= docker build
HELM ?= helm
CHART := charts/pixrelay
TAG ?= $(shell sed -n 's/^appVersion: //p' $(CHART)/Chart.yaml)
# Matches the chart's imageRegistry.
IMAGE_REGISTRY ?=
# A hub model to bake into the predictor.
MODEL ?=
# kind or minikube.
CLUSTER ?= kind
# With linux/amd64,linux/arm64, a release is built for each by buildx, with an SBOM.
PLATFORMS ?=
HELM_PUSH_ARGS ?=
# The chart's tests need no torch, so they get a small environment. .venv also has all they need.
E2E_VENV ?= .venv-e2e

IMAGE := $(if $(IMAGE_REGISTRY),$(IMAGE_REGISTRY)/)pixrelay
BUILD_PREDICTOR = $(BUILDER) $(BUILD_ARGS) -f predictor/Dockerfile $(if $(MODEL),--build-arg MODEL=$(MODEL)) \
	$(if $(TORCH_INDEX_URL),--build-arg TORCH_INDEX_URL=$(TORCH_INDEX_URL))
E2E_IMAGES := pixrelay-transformer:e2e pixrelay-predictor:e2e pixrelay-predictor:e2e-optimized \
	pixrelay-transformer:released pixrelay-predictor:released-no-torch
# The commit of the last release, from which the tests upgrade.
RELEASED = $(shell sed -n 's/^RELEASED = "\([^"]*\)".*/\1/p' tests/released/conftest.py)
# Helm 3 and 4 differ in the blank lines that they leave.
RENDER = $(HELM) template pixrelay $(CHART) --skip-tests | grep -v -e '^$$' -e 'managed-by: Helm'

.PHONY: images image-transformer image-predictor image-no-torch image-optimized manifests \
	check-chart check-alerts check-workflows e2e e2e-images released-images e2e-test kind-up kind-load kind-down \
	minikube-up minikube-load minikube-down release release-images release-chart

images: image-transformer image-predictor

image-transformer:
	$(BUILDER) $(BUILD_ARGS) -f transformer/Dockerfile -t $(IMAGE)-transformer:$(TAG) .

image-predictor:
	$(BUILD_PREDICTOR) -t $(IMAGE)-predictor:$(TAG) .

image-no-torch image-optimized: image-%:
	$(BUILD_PREDICTOR) --target $* -t $(IMAGE)-predictor:$(TAG)-$* .

manifests:
	$(HELM) lint --quiet $(CHART)
	$(RENDER) > k8s/pixrelay.yaml

ifneq ($(E2E_VENV),$(VENV))
$(E2E_VENV)/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $(E2E_VENV)
	$(E2E_VENV)/bin/pip install --quiet -c $(LOCK) -e '.[bulk]' kubernetes onnx pytest 'tritonclient[grpc,http]'
	touch $@
endif

check-chart: $(E2E_VENV)/installed
	$(HELM) lint --strict $(CHART)
	$(RENDER) | diff -u k8s/pixrelay.yaml - || { echo "k8s/pixrelay.yaml is stale: make manifests"; exit 1; }
	HELM=$(HELM) $(E2E_VENV)/bin/pytest -q charts/test_render.py

check-alerts:
	promtool test rules charts/alerts_test.yaml

check-workflows:
	actionlint
	zizmor --offline --quiet .

# The cluster has its own kubeconfig, so that the user's current context stays as it is.
e2e: export KUBECONFIG := $(CURDIR)/build/e2e.kubeconfig
e2e: $(E2E_VENV)/installed e2e-images build/detr
	mkdir -p build
	trap '$(MAKE) $(CLUSTER)-down' EXIT; trap 'exit 130' INT TERM; \
		$(MAKE) $(CLUSTER)-up && $(MAKE) $(CLUSTER)-load && $(MAKE) e2e-test

e2e-images: released-images
	$(MAKE) images image-optimized IMAGE_REGISTRY= TAG=e2e MODEL=timm/resnet18.a1_in1k

released-images:
	rm -rf build/released && mkdir -p build/released
	git archive --output build/released.tar $(RELEASED)
	tar -xf build/released.tar -C build/released
	$(MAKE) -C build/released image-transformer image-no-torch IMAGE_REGISTRY= TAG=released

# A test copies it into its pod, so that the cluster needs no way out.
build/detr:
	curl -fsSL --create-dirs --output-dir $@.part --remote-name-all \
		'https://huggingface.co/facebook/detr-resnet-50/resolve/main/{config.json,preprocessor_config.json,model.safetensors}'
	mv $@.part $@

e2e-test: $(E2E_VENV)/installed build/detr
	$(E2E_VENV)/bin/pytest e2e $(ARGS)

kind-up:
	kind create cluster --name pixrelay-e2e --config k8s/kind.yaml --wait 2m

kind-load:
	kind load docker-image --name pixrelay-e2e $(E2E_IMAGES)

kind-down:
	kind delete cluster --name pixrelay-e2e

minikube-up:
	minikube start --profile minikube-pixrelay-e2e --memory 6g

minikube-load:
	minikube image load --profile minikube-pixrelay-e2e $(E2E_IMAGES)

minikube-down:
	minikube delete --profile minikube-pixrelay-e2e

# Needs docker and helm to be logged in to IMAGE_REGISTRY.
release:
	test -n "$(IMAGE_REGISTRY)" || { echo "set IMAGE_REGISTRY"; exit 1; }
	grep -qx 'appVersion: $(TAG)' $(CHART)/Chart.yaml || { echo "$(TAG) is not the chart's appVersion"; exit 1; }
	$(MAKE) release-images release-chart

release-images:
ifdef PLATFORMS
	$(MAKE) images image-no-torch BUILDER='docker buildx build --platform $(PLATFORMS) --sbom=true --push'
else
	$(MAKE) images image-no-torch
	for image in transformer:$(TAG) predictor:$(TAG) predictor:$(TAG)-no-torch; do \
		docker push $(IMAGE)-$$image || exit; done
endif

release-chart:
	rm -rf build/chart && mkdir -p build && cp -r $(CHART) build/chart
	sed 's|^global:.*|global: {imageRegistry: "$(IMAGE_REGISTRY)"}|' $(CHART)/values.yaml > build/chart/values.yaml
	$(HELM) package build/chart --version $(TAG) --destination build
	$(HELM) push $(HELM_PUSH_ARGS) build/pixrelay-$(TAG).tgz oci://$(IMAGE_REGISTRY)/charts
