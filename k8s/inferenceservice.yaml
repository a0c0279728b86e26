# The two images under KServe's controller, which gives the transformer --model_name,
# --predictor_host and --http_port, and containerConcurrency as --workers if that is set.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: resnet18
  annotations:
    # Knative, the default, resolves each tag in a registry, so it can't start a local image.
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: pixrelay-predictor:0.3.0
        # The name must be the InferenceService's. For a model in storage, leave out --model and
        # set the variable STORAGE_URI. A model that states no preprocessing also needs --recipe.
        args: [--model_name, resnet18, --model, timm/resnet18.a1_in1k, --drain_delay, "5"]
        ports:
          - {containerPort: 8080, protocol: TCP}
        # KServe's default probe passes as soon as the port is open, before the model is loaded.
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
        resources:
          requests: {cpu: 500m, memory: 1Gi}
          limits: {cpu: "4", memory: 4Gi}
  transformer:
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: pixrelay-transformer:0.3.0
        # With --workers here, a containerConcurrency of 32 does not start 32 processes.
        args: [--drain_delay, "5", --workers, "0"]
        env:
          # KServe routes one port of the predictor, here REST's: v2 or v1.
          - {name: PREDICTOR_PROTOCOL, value: v2}
        readinessProbe:
          httpGet: {path: "/v2/health/ready?strict=false", port: 8080}
        resources:
          requests: {cpu: 250m, memory: 256Mi}
          limits: {cpu: "2", memory: 2Gi}
