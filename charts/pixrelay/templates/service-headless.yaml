{{- if .Values.predictor.enabled -}}
# Lists every predictor pod, so that a transformer can spread its requests and check each one's
# health itself. Through a ClusterIP, a long-lived connection would stay with one pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pixrelay.name" (list . "predictor-headless") }}
  labels: {{- include "pixrelay.labels" (list . "predictor-headless") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "pixrelay.selector" (list . "predictor") | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 8081, targetPort: grpc}
{{- end }}
