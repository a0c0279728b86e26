{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $service := get $.Values $name }}
{{- $isPredictor := eq $name "predictor" }}
{{- $maps := include "pixrelay.configNames" $this | fromYaml }}
{{- $record := include "pixrelay.record" $this | fromYaml }}
{{- $storageSecret := $service.storageSecretName | default $record.storageSecretName }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $.Values.tls.secretName) }}
{{- $replicas := toString (int $service.replicas) }}
{{- if or $service.autoscaling.enabled (kindIs "invalid" $service.replicas) }}
{{- $replicas = include "pixrelay.live.replicas" $this }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pixrelay.name" $this }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
  {{- if not $replicas }}
  annotations: {pixrelay/replicas: unstated}
  {{- end }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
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
      {{- with $service.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "pixrelay.podDefaults" $this | nindent 6 }}
      {{- /* A new volume belongs to root. */}}
      {{- $writable := dict }}
      {{- if and (or $service.cacheVolume $record.volume) (not $.Values.openShift) }}
      {{- $writable = dict "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" }}
      {{- end }}
      securityContext: {{- mergeOverwrite $writable ($.Values.podSecurityContext | default dict) | toYaml | nindent 8 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainDelay $.Values.requestTimeout 5 }}
      {{- range $field := list "initContainers" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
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
          {{- $sources := list }}
          {{- with $maps.hop }}{{ $sources = list (dict "configMapRef" (dict "name" .)) }}{{ end }}
          {{- with $storageSecret }}{{ $sources = append $sources (dict "secretRef" (dict "name" .)) }}{{ end }}
          {{- with concat $sources ($service.envFrom | default list) }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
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
            {{- if $record.volume }}
            - {name: pixrelay-recording, mountPath: /mnt/recording}
            {{- end }}
            {{- if $storageSecret }}
            - {name: pixrelay-storage, mountPath: /etc/pixrelay/storage, readOnly: true}
            {{- end }}
            {{- if $maps.files }}
            - {name: files, mountPath: /etc/pixrelay/files, readOnly: true}
            {{- end }}
            {{- if $.Values.apiKey.secretName }}
            - {name: pixrelay-keys, mountPath: /etc/pixrelay/keys, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /etc/pixrelay/tls, readOnly: true}
            {{- end }}
            {{- with $service.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with $service.extraContainers }}
        {{- toYaml . | nindent 8 }}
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
        {{- with $record.volume }}
        - name: pixrelay-recording
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $storageSecret }}
        - {name: pixrelay-storage, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $maps.files }}
        - {name: files, configMap: {name: {{ . }}}}
        {{- end }}
        {{- with $.Values.apiKey.secretName }}
        - name: pixrelay-keys
          secret:
            secretName: {{ quote . }}
            optional: true # for extra-keys
            items: [{key: {{ quote $.Values.apiKey.key }}, path: key}, {key: extra-keys, path: extra-keys}]
        {{- end }}
        {{- with $.Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $service.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
