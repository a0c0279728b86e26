{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $entry := list . (include "pixrelay.entry" .) -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "pixrelay.fullname" . }}
  labels: {{- include "pixrelay.labels" $entry | nindent 4 }}
  {{- /* ingress-nginx would refuse a photo of over 1 MB, and cut a request off after 60 s. */}}
  {{- $limits := dict "nginx.ingress.kubernetes.io/proxy-body-size" "64m" }}
  {{- if gt (int .Values.requestTimeout) 60 }}
  {{- $_ := set $limits "nginx.ingress.kubernetes.io/proxy-read-timeout" (add .Values.requestTimeout 5 | toString) }}
  {{- end }}
  annotations: {{- mergeOverwrite $limits ($ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ required "ingress.tlsSecretName needs ingress.host" $ingress.host | quote }}]
  {{- end }}
  rules:
    - http:
        paths:
          {{- $paths := include "pixrelay.publishedPaths" $ingress.paths | fromYaml }}
          {{- range $type, $list := dict "Exact" $paths.exact "Prefix" $paths.prefixes }}
          {{- range $list }}
          - path: {{ quote . }}
            {{- /* Some releases of ingress-nginx refuse a dot in a path of the other two types. */}}
            pathType: {{ ternary "ImplementationSpecific" $type (contains "." .) }}
            backend:
              service:
                name: {{ include "pixrelay.name" $entry }}
                port: {name: http}
          {{- end }}
          {{- end }}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
