{{/* Each of these renders a map from a variable's name to the rest of its entry. */}}

{{- define "pixrelay.env.apiKey" -}}
{{- if .Values.apiKey.secretName }}
PIXRELAY_API_KEY:
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.apiKey.secretName }}, key: {{ quote .Values.apiKey.key }}}
{{- end }}
{{- end }}

{{- define "pixrelay.env.server" -}}
{{- $ := first . }}
{{- $service := get $.Values (last .) }}
HOME: {value: /tmp}
PIXRELAY_DRAIN_DELAY: {value: "{{ int $.Values.drainDelay }}"}
PIXRELAY_REQUEST_TIMEOUT: {value: "{{ int $.Values.requestTimeout }}"}
{{- with $service.modelName }}
PIXRELAY_MODEL_NAME: {value: {{ quote . }}}
{{- end }}
{{- if kindIs "map" $service.recipe }}
PIXRELAY_RECIPE: {value: {{ toJson $service.recipe | quote }}}
{{- else if $service.recipe }}
PIXRELAY_RECIPE: {value: {{ quote $service.recipe }}}
{{- end }}
{{- range include "pixrelay.files" $service | fromJson | keys }}
PIXRELAY_{{ splitList "." . | first | upper }}: {value: /etc/pixrelay/files/{{ . }}}
{{- end }}
{{- if $.Values.tls.secretName }}
PIXRELAY_TLS_CERT: {value: /etc/pixrelay/tls/tls.crt}
PIXRELAY_TLS_KEY: {value: /etc/pixrelay/tls/tls.key}
{{- end }}
{{- with include "pixrelay.record" . | fromYaml }}
{{- include "pixrelay.checkRecord" (list $ $service .) }}
PIXRELAY_RECORD: {value: {{ quote .place }}}
{{- range $name, $value := pick . "share" "below" }}
{{- if not (kindIs "invalid" $value) }}
PIXRELAY_RECORD_{{ upper $name }}: {value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- with .limit | default (include "pixrelay.belowSizeLimit" .volume) }}
PIXRELAY_RECORD_LIMIT: {value: {{ quote . }}}
{{- end }}
{{- end }}
{{- include "pixrelay.env.apiKey" $ }}
{{- $hasOwnKey := regexMatch `PIXRELAY_API_KEY"|--api[-_]key["=]` (toJson (list $service.env $service.args)) }}
{{- if and $.Values.apiKey.secretName (not $hasOwnKey) }}
PIXRELAY_API_KEY_FILE: {value: "/etc/pixrelay/keys/key:/etc/pixrelay/keys/extra-keys"}
{{- end }}
{{- end }}

{{/* Both hosts are always set, so that changing PREDICTOR_PROTOCOL alone switches the hop. */}}
{{- define "pixrelay.env.transformer" -}}
{{- $transformer := .Values.transformer }}
{{- if .Values.predictor.enabled }}
{{- if or $transformer.predictorHost $transformer.predictorGrpcHost }}
{{- fail "transformer.predictorHost and predictorGrpcHost name an existing predictor: also set predictor.enabled=false" }}
{{- end }}
{{- $pods := include "pixrelay.name" (list . "predictor-headless") }}
PREDICTOR_HOST: {value: "{{ $pods }}:8080"}
PREDICTOR_GRPC_HOST: {value: "{{ $pods }}:8081"}
{{- if .Values.tls.secretName }}
PIXRELAY_PREDICTOR_TLS: {value: "true"}
{{- with .Values.tls.caKey }}
PIXRELAY_PREDICTOR_CA: {value: "/etc/pixrelay/tls/{{ . }}"}
{{- end }}
{{- end }}
{{- else }}
PREDICTOR_HOST: {value: {{ required "predictor.enabled is false: set transformer.predictorHost" $transformer.predictorHost | quote }}}
{{- with $transformer.predictorGrpcHost }}
PREDICTOR_GRPC_HOST: {value: {{ quote . }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "pixrelay.env.predictor" -}}
{{- $predictor := .Values.predictor }}
XDG_CACHE_HOME: {value: /cache}
{{- with $predictor.cacheLimit | default (include "pixrelay.belowSizeLimit" $predictor.cacheVolume) }}
PIXRELAY_CACHE_LIMIT: {value: {{ quote . }}}
{{- end }}
{{- with $predictor.model }}
PIXRELAY_MODEL: {value: {{ quote . }}}
{{- end }}
{{- with $predictor.task }}
PIXRELAY_TASK: {value: {{ quote . }}}
{{- end }}
{{- include "pixrelay.checkRepository" $predictor }}
{{- with $predictor.modelRepository }}
PIXRELAY_MODEL_REPOSITORY: {value: {{ quote . }}}
{{- end }}
{{- if ne ($predictor.modelControl | default "none") "none" }}
PIXRELAY_MODEL_CONTROL: {value: {{ $predictor.modelControl }}}
{{- end }}
{{- with $predictor.loadModels }}
PIXRELAY_LOAD_MODEL: {value: {{ join " " . | quote }}}
{{- end }}
{{- with $predictor.maxLoadedModels }}
PIXRELAY_MAX_LOADED_MODELS: {value: "{{ int . }}"}
{{- end }}
{{- if eq (toString $predictor.exitOnError) "false" }}
PIXRELAY_EXIT_ON_ERROR: {value: "false"}
{{- end }}
{{- if $predictor.modelVolume }}
STORAGE_URI: {value: /mnt/models}
{{- end }}
{{- if $predictor.hubToken.secretName }}
HF_TOKEN:
  valueFrom:
    secretKeyRef: {name: {{ quote $predictor.hubToken.secretName }}, key: {{ quote $predictor.hubToken.key }}}
{{- end }}
{{- end }}

{{/* The user's variables replace ours: server-side apply refuses a name that is listed twice. */}}
{{- define "pixrelay.env" -}}
{{- $ := first . }}
{{- $own := (get $.Values (last .)).env }}
{{- $env := print (include "pixrelay.env.server" .) (include (print "pixrelay.env." (last .)) $) | fromYaml }}
{{- range $own }}{{ $_ := unset $env .name }}{{ end }}
{{- $entries := list }}
{{- range $name, $entry := $env }}{{ $entries = append $entries (set $entry "name" $name) }}{{ end }}
{{- concat $entries $own | toYaml }}
{{- end }}
