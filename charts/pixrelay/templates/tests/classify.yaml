{{- $entry := list . (include "pixrelay.entry" .) }}
{{- $ca := and .Values.tls.secretName .Values.tls.caKey -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "pixrelay.name" (list . "test") }}
  labels: {{- include "pixrelay.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    {{- /* Older releases of Helm would delete the pod before they read its log. */}}
    {{- $readsFirst := semverCompare ">=4.2.0-0" .Capabilities.HelmVersion.Version }}
    helm.sh/hook-delete-policy: before-hook-creation{{ if $readsFirst }},hook-succeeded{{ end }}
spec:
  {{- include "pixrelay.podDefaults" (list . "test") | nindent 2 }}
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  restartPolicy: Never
  {{- with (get .Values (last $entry)).nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with (get .Values (last $entry)).tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    - name: test
      {{- include "pixrelay.image" $entry | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/classify.py" | quote }}]
      env:
        - name: URL
          value: {{ ternary "http" "https" (empty .Values.tls.secretName) }}://{{ include "pixrelay.name" $entry }}:8080
        - name: PHOTO
          value: {{ .Files.Get "files/coffee.jpg" | b64enc }}
        - name: EXPECTED_LABEL
          value: {{ quote .Values.test.expectedLabel }}
        {{- range $name, $rest := include "pixrelay.env.apiKey" . | fromYaml }}
        - {{ set $rest "name" $name | toJson }}
        {{- end }}
        {{- with $ca }}
        - {name: SSL_CERT_FILE, value: /etc/pixrelay/tls/ca.crt}
      volumeMounts:
        - {name: tls, mountPath: /etc/pixrelay/tls, readOnly: true}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {cpu: 500m, memory: 128Mi}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
  {{- with $ca }}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote $.Values.tls.secretName }}
        items: [{key: {{ quote . }}, path: ca.crt}]
  {{- end }}
