{{/* Templates that take a list are called with (list $ COMPONENT). */}}

{{/* Leaves room for the longest suffix, "-predictor-headless", in a name of 63 characters. */}}
{{- define "pixrelay.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-pixrelay" .Release.Name) (contains "pixrelay" .Release.Name) }}
{{- .Values.fullnameOverride | default $name | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "pixrelay.name" -}}
{{ include "pixrelay.fullname" (first .) }}-{{ last . }}
{{- end }}

{{- define "pixrelay.selector" -}}
app.kubernetes.io/name: pixrelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pixrelay.labels" -}}
{{ include "pixrelay.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The enabled services, separated by spaces. Callers talk to the first. */}}
{{- define "pixrelay.services" -}}
{{- if and .Values.transformer.enabled .Values.predictor.enabled }}transformer predictor
{{- else if .Values.transformer.enabled }}transformer
{{- else if .Values.predictor.enabled }}predictor
{{- else }}{{ fail "transformer.enabled and predictor.enabled are both false: nothing to install" }}
{{- end }}
{{- end }}

{{- define "pixrelay.entry" -}}
{{ include "pixrelay.services" . | splitList " " | first }}
{{- end }}

{{- define "pixrelay.image" -}}
{{- $ := first . }}
{{- $image := (get $.Values (last .)).image }}
{{- $repository := list $.Values.imageRegistry $image.repository | compact | join "/" -}}
image: {{ printf "%s:%s" $repository ($image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* The user's files for one service, by name. */}}
{{- define "pixrelay.files" -}}
{{- $files := dict }}
{{- with .config }}{{ $_ := set $files "config.yaml" . }}{{ end }}
{{- with .preprocess }}{{ $_ := set $files "preprocess.py" . }}{{ end }}
{{- with .classLabels }}
{{- $_ := set $files (ternary "labels.json" "labels.txt" (regexMatch "^\\s*[\\[{]" .)) . }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* What every pod of the release has in its spec. */}}
{{- define "pixrelay.podDefaults" -}}
# A Service's own variables, such as PIXRELAY_PREDICTOR_PORT, would read as settings.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
