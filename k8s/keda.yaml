# Scales the predictor on the rows that wait for it, which suits a GPU. Needs KEDA, a Prometheus that
# scrapes the pods, and the chart's predictor.replicas=null.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: pixrelay-predictor
spec:
  scaleTargetRef: {name: pixrelay-predictor}
  minReplicaCount: 1 # with no predictor, nothing waits: callers get 503
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(pixrelay_row_wait_seconds_total{namespace="default", job="pixrelay-predictor"}[2m]))
        threshold: "4" # waiting rows for each pod
