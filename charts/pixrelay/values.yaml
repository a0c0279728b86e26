# README.md describes every value.

transformer:
  enabled: true
  predictorProtocol: grpc-v2 # or v2, v1
  # With predictor.enabled=false: HOST[:PORT] of an existing predictor.
  predictorHost: ""
  predictorGrpcHost: ""
  startupTimeout: 60
  minReadySeconds: 0
  # The CPU limit sizes the pools; without one, they are sized for the whole node.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {cpu: 2, memory: 2Gi}
  # Name of the model in the routes. Default: the predictor's models.
  modelName: ""
  # As --recipe: imagenet, or a map such as {size: 112, mean: 0.5, std: 0.5}. Default: the model's.
  recipe: null
  # Contents of the files behind --config, --labels and --preprocess; fill them with --set-file.
  config: ""
  classLabels: ""
  preprocess: ""
  # Any other setting, as flags or as variables.
  args: []
  env: []
  envFrom: []
  image:
    repository: pixrelay-transformer
    tag: "" # default: the chart's appVersion
    digest: ""
    pullPolicy: IfNotPresent
  replicas: 1 # null leaves the count to others
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    cpuUtilization: 80 # percent of the CPU request
    metrics: [] # replaces cpuUtilization
    behavior: {}
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  service:
    type: ClusterIP
    annotations: {}
  initContainers: []
  extraContainers: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

predictor:
  enabled: true
  # As --model. Default: the root of modelVolume, else the image's model, else ResNet-18 from the hub.
  model: ""
  # As --task, such as detection or raw. Default: it follows from the model.
  task: ""
  # In place of model: a bucket's URL, or a folder such as /mnt/models, with NAME/VERSION/model.*.
  modelRepository: ""
  # Or poll, lazy or explicit. An explicit load reaches only one pod.
  modelControl: none
  # With lazy, the models that stay loaded. With explicit, those that each pod starts with.
  loadModels: []
  # With lazy, the most models that a pod holds. Default: as many as fit in its memory.
  maxLoadedModels: null
  # If false, a new pod serves the other models when one is broken.
  exitOnError: true
  # A Secret with the store's variables. Its entries are also files in /etc/pixrelay/storage.
  storageSecretName: ""
  # A volume source, mounted read-only at /mnt/models.
  modelVolume: {}
  # A volume source that keeps downloads and conversions. Default: an emptyDir.
  cacheVolume: {}
  # The most that it holds, such as 50Gi. Default: 10Gi, or just below an emptyDir's sizeLimit.
  cacheLimit: ""
  hubToken: {secretName: "", key: token}
  startupTimeout: 600
  # Transformers find predictors through DNS, so an old pod must outlast a cached answer.
  minReadySeconds: 30
  resources:
    requests: {cpu: 350m, memory: 1Gi}
    limits: {cpu: 4, memory: 4Gi}
  # Name of the model in the routes. Default: the model's short name.
  modelName: ""
  # As --recipe: imagenet, or a map such as {size: 112, mean: 0.5, std: 0.5}. Default: the model's.
  recipe: null
  # Contents of the files behind --config, --labels and --preprocess; fill them with --set-file.
  config: ""
  classLabels: ""
  preprocess: ""
  # Any other setting, as flags or as variables.
  args: []
  env: []
  envFrom: []
  image:
    repository: pixrelay-predictor
    tag: "" # default: the chart's appVersion
    digest: ""
    pullPolicy: IfNotPresent
  replicas: 1 # null leaves the count to others
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    cpuUtilization: 80 # percent of the CPU request
    metrics: [] # replaces cpuUtilization
    behavior: {}
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  service:
    type: ClusterIP
    annotations: {}
  initContainers: []
  extraContainers: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

# Seconds. The pods' grace period is their sum plus five.
drainDelay: 5
requestTimeout: 60

# Keeps a sample of the callers' photos. Only the service that callers reach gets these.
record:
  # A bucket's URL. Default: /mnt/recording if there is a volume, and else nothing is recorded.
  place: ""
  # A volume source, mounted at /mnt/recording.
  volume: {}
  # The most that a folder holds, such as 50Gi. Default: 1Gi, or just below an emptyDir's sizeLimit.
  limit: ""
  share: null # of the requests; default: 0.01
  below: null # a top score below which a photo is always kept
  # A Secret with the bucket's variables, or an existing account with a cloud role.
  storageSecretName: ""
  serviceAccountName: ""

apiKey: {secretName: "", key: api-key}
tls: {secretName: "", caKey: ca.crt}

imageRegistry: ""
global: {imageRegistry: ""}
imagePullSecrets: []
serviceAccountName: ""
serviceAccount: {create: false, annotations: {}}
fullnameOverride: ""
commonLabels: {}
extraObjects: []

# OpenShift assigns each pod its user and groups, and refuses the fsGroup that cacheVolume brings.
openShift: false
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # Path prefixes to publish. Default: every route except /metrics and /v2/repository.
  paths: []
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [] # as ingress.paths
  annotations: {}

networkPolicy:
  enabled: false
  callers:
    - podSelector: {}
  monitors: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}

grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

test:
  expectedLabel: ""
