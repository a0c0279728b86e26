{{- if (.Values.httpRoute).enabled }}
{{- $route := .Values.httpRoute }}
{{- $entry := list . (include "pixrelay.entry" .) -}}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "pixrelay.fullname" . }}
  labels: {{- include "pixrelay.labels" $entry | nindent 4 }}
  {{- with $route.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- $route.parentRefs | default nil | required "httpRoute.enabled needs httpRoute.parentRefs" | toYaml | nindent 4 }}
  {{- with $route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- $paths := include "pixrelay.publishedPaths" $route.paths | fromYaml }}
    {{- range $type, $list := dict "Exact" $paths.exact "PathPrefix" $paths.prefixes }}
    {{- /* Older releases of the Gateway API allow only eight matches in a rule. */}}
    {{- range chunk 8 ($list | default list) }}
    - backendRefs: [{name: {{ include "pixrelay.name" $entry }}, port: 8080}]
      # Envoy Gateway would cut a request off after 15 s. Ours ends first, and says why.
      timeouts: {request: {{ add $.Values.requestTimeout 5 }}s}
      matches:
        {{- range . }}
        - path: {type: {{ $type }}, value: {{ quote . }}}
        {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
