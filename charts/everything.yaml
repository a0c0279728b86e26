# Values that switch on every optional part of the chart, for the tests.
imageRegistry: registry.example.com/team
imagePullSecrets: [{name: pull}]
apiKey: {secretName: key}
tls: {secretName: tls}
record: {volume: {persistentVolumeClaim: {claimName: photos}}, limit: 50Gi, share: 0.05, below: 0.5}
ingress: {enabled: true, className: example, host: example.com, tlsSecretName: site, annotations: {a: b}}
networkPolicy:
  enabled: true
  monitors: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
httpRoute: {enabled: true, parentRefs: [{name: gateway}], hostnames: [example.com], annotations: {a: b}}
serviceAccount: {create: true, annotations: {a: b}}
commonLabels: {owner: vision, app.kubernetes.io/name: mine}
extraObjects:
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: extra, labels: {owner: vision}}, data: {of: "{{ .Release.Name }}"}}
grafanaDashboard: {enabled: true}
transformer:
  preprocess: "class Preprocess: ...\n"
  recipe: imagenet
  args: [--wire-dtype, FP16]
  env: [{name: PREDICTOR_PROTOCOL, value: v1}]
  envFrom: [{secretRef: {name: more}}]
  image: {digest: "sha256:0000000000000000000000000000000000000000000000000000000000000000"}
  initContainers:
    - &helper
      name: first
      image: helper
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  extraContainers: [{<<: *helper, name: beside}]
  autoscaling: {enabled: true}
  service: {type: LoadBalancer, annotations: {a: b}}
  podLabels: {team: vision}
  podAnnotations: {a: b}
  volumes: [{name: extra, emptyDir: {}}]
  volumeMounts: [{name: extra, mountPath: /extra}]
predictor:
  model: /mnt/models/model.pt2
  modelName: "123"
  task: detection
  recipe: {size: [320, 480], mode: squash}
  modelVolume: {persistentVolumeClaim: {claimName: models}}
  cacheVolume: {persistentVolumeClaim: {claimName: cache}}
  hubToken: {secretName: hub}
  config: "version: 1\n"
  classLabels: '["cat", "dog"]'
  resources: {limits: {nvidia.com/gpu: 1}}
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  podDisruptionBudget: {maxUnavailable: 25%}
  autoscaling:
    enabled: true
    behavior: {scaleDown: {stabilizationWindowSeconds: 60}}
    metrics:
      - type: Pods
        pods: {metric: {name: pixrelay_queue_rows}, target: {type: AverageValue, averageValue: "4"}}
  nodeSelector: {accelerator: gpu}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/component: predictor}}
  priorityClassName: serving
  runtimeClassName: nvidia
