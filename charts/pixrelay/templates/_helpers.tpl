{{/* Templates that take a list are called with (list $ COMPONENT).
A value may be absent, because --reuse-values keeps the defaults of the chart that was first installed. */}}

{{/* Leaves room for the longest suffix, "-predictor-headless", in a name of 63 characters. */}}
{{- define "pixrelay.fullname" -}}
{{ include "pixrelay.wantedName" . | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "pixrelay.wantedName" -}}
{{- $name := ternary .Release.Name (printf "%s-pixrelay" .Release.Name) (contains "pixrelay" .Release.Name) }}
{{- .Values.fullnameOverride | default $name }}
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
{{- $ := first . }}
{{- $ours := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service }}
{{- merge (include "pixrelay.selector" . | fromYaml) $ours ($.Values.commonLabels | default dict) | toYaml }}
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
{{- $registry := $.Values.imageRegistry | default ($.Values.global).imageRegistry }}
{{- $repository := list $registry $image.repository | compact | join "/" }}
{{- $tagged := printf "%s:%s" $repository ($image.tag | default $.Chart.AppVersion) -}}
image: {{ list $tagged $image.digest | compact | join "@" | quote }}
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

{{/* What a service's ConfigMaps hold, by purpose. The protocol arrives through envFrom, so that
`kubectl set env` overrides it without taking a field from Helm. */}}
{{- define "pixrelay.configData" -}}
{{- $service := get (first .).Values (last .) }}
{{- $data := dict }}
{{- with include "pixrelay.files" $service | fromJson }}{{ $_ := set $data "files" . }}{{ end }}
{{- with $service.predictorProtocol }}{{ $_ := set $data "hop" (dict "PREDICTOR_PROTOCOL" .) }}{{ end }}
{{- toJson $data }}
{{- end }}

{{/* Their names, by purpose. Each follows from the content, so that a revision has its own. */}}
{{- define "pixrelay.configNames" -}}
{{- range $purpose, $data := include "pixrelay.configData" . | fromJson }}
{{ $purpose }}: {{ include "pixrelay.name" $ }}-{{ toJson $data | sha256sum | trunc 7 }}
{{- end }}
{{- end }}

{{/* The paths that an Ingress or an HTTPRoute publishes, given the user's list of prefixes.
Neither can exclude a path, so the default lists every route except /metrics and /v2/repository.
It is not in values.yaml, because --reuse-values would then keep an older chart's list. */}}
{{- define "pixrelay.publishedPaths" -}}
{{- if . -}}
prefixes: {{ toJson . }}
{{- else -}}
exact: [/, /v2, /ping, /docs, /openapi.json, /embeddings]
prefixes: [/v1, /v2/models, /v2/health, /serve, /predictions, /models, /static]
{{- end }}
{{- end }}

{{/* The account that the chart makes, if any. */}}
{{- define "pixrelay.newAccount" -}}
{{- if or (.Values.serviceAccount).create (.Values.serviceAccount).annotations }}
{{- .Values.serviceAccountName | default (include "pixrelay.fullname" .) }}
{{- end }}
{{- end }}

{{/* The values under `record`, with the place filled in, for the service that records. Else nothing. */}}
{{- define "pixrelay.record" -}}
{{- $ := first . }}
{{- $record := $.Values.record | default dict }}
{{- if and (or $record.place $record.volume) (eq (last .) (include "pixrelay.entry" $)) }}
{{- set (deepCopy $record) "place" ($record.place | default "/mnt/recording") | toYaml }}
{{- end }}
{{- end }}

{{/* A pod's account. Annotations grant a cloud role, which only the service that reads models needs. */}}
{{- define "pixrelay.account" -}}
{{- $ := first . }}
{{- $reader := include "pixrelay.services" $ | splitList " " | last }}
{{- $record := include "pixrelay.record" . | fromYaml }}
{{- if $record.serviceAccountName }}
{{- $record.serviceAccountName }}
{{- else if or (not ($.Values.serviceAccount).annotations) (eq (last .) $reader) }}
{{- include "pixrelay.newAccount" $ | default $.Values.serviceAccountName | default "" }}
{{- end }}
{{- end }}

{{/* What every pod of the release has in its spec. */}}
{{- define "pixrelay.podDefaults" -}}
# A Service's own variables, such as PIXRELAY_PREDICTOR_PORT, would read as settings.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with include "pixrelay.account" . }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Nine tenths of an emptyDir's sizeLimit. A process can't see it, and its pod is evicted above it. */}}
{{- define "pixrelay.belowSizeLimit" -}}
{{- $limit := ((.).emptyDir).sizeLimit | toString }}
{{- if regexMatch "^[0-9.]+[kKMGT]i?$" $limit }}
{{- printf "%.3f%s" (regexFind "[0-9.]+" $limit | mulf 0.9) (regexFind "[A-Za-z]+" $limit) }}
{{- end }}
{{- end }}
