{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $service := get $.Values $name }}
{{- $isPredictor := eq $name "predictor" }}
{{- $files := include "pixrelay.files" $service }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $.Values.tls.secretName) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
spec:
  {{- if not $service.autoscaling.enabled }}
  replicas: {{ int $service.replicas }}
  {{- end }}
  minReadySeconds: {{ int $service.minReadySeconds }}
  progressDeadlineSeconds: {{ add $service.startupTimeout $service.minReadySeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $service.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "pixrelay.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "pixrelay.labels" $this | fromYaml) $service.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/files" (sha256sum $files)) $service.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "pixrelay.podDefaults" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainDelay $.Values.requestTimeout 5 }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
      {{- with get $service $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "pixrelay.image" $this | nindent 10 }}
          {{- with $service.args }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          env: {{- include "pixrelay.env" $this | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 8081}
          startupProbe:
            httpGet: {path: /v2/health/{{ ternary "ready" "live" $isPredictor }}, port: http, scheme: {{ $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: {{ int $service.startupTimeout }}
          readinessProbe:
            {{- if $isPredictor }}
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            {{- else }}
            # Stays ready without a predictor, so that callers get a 503 and not a refused connection.
            httpGet: {path: "/v2/health/ready?strict=false", port: http, scheme: {{ $scheme }}}
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml $service.resources | nindent 12 }}
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $isPredictor }}
            - {name: cache, mountPath: /cache}
            {{- end }}
            {{- if $service.modelVolume }}
            - {name: model, mountPath: /mnt/models, readOnly: true}
            {{- end }}
            {{- if fromJson $files }}
            - {name: files, mountPath: /etc/pixrelay/files, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /etc/pixrelay/tls, readOnly: true}
            {{- end }}
            {{- with $service.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $isPredictor }}
        - name: cache
          {{- $service.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- end }}
        {{- with $service.modelVolume }}
        - name: model
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if fromJson $files }}
        - {name: files, configMap: {name: {{ include "pixrelay.name" $this }}}}
        {{- end }}
        {{- with $.Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $service.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
