{{/* What an upgrade must know of the release as it runs. `helm template` sees none of it. */}}

{{- define "pixrelay.live" -}}
{{ lookup "apps/v1" "Deployment" (first .).Release.Namespace (include "pixrelay.name" .) | toJson }}
{{- end }}

{{/* Its variables that have a plain value. */}}
{{- define "pixrelay.live.env" -}}
{{- $env := dict }}
{{- range include "pixrelay.live" . | fromJson | dig "spec" "template" "spec" "containers" list }}
{{- if eq .name (last $) }}{{ range .env }}{{ $_ := set $env .name .value }}{{ end }}{{ end }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* Where others own the count, but the last revision stated it: dropping the field would reset it
to 1. Anywhere else it stays unstated, or a rollback would bring back an old count. */}}
{{- define "pixrelay.live.replicas" -}}
{{- $ := first . }}
{{- $live := include "pixrelay.live" . | fromJson }}
{{- $wasUnstated := dig "metadata" "annotations" "pixrelay/replicas" "" $live }}
{{- if and (get $.Values (last .)).autoscaling.enabled (eq (dig "metadata" "labels" "app.kubernetes.io/version" "" $live) "0.1.0") }}
{{- $wasUnstated = lookup "autoscaling/v2" "HorizontalPodAutoscaler" $.Release.Namespace $live.metadata.name }}
{{- end }}
{{- $isHelms := false }}
{{- range dig "metadata" "managedFields" list $live }}
{{- $resets := or (eq .operation "Update") (hasKey (dig "f:spec" dict .fieldsV1) "f:replicas") }}
{{- $isHelms = or $isHelms (and (contains "helm" .manager) $resets) }}
{{- end }}
{{- if and $isHelms (not $wasUnstated) }}{{ int $live.spec.replicas }}{{ end }}
{{- end }}

{{/* Whether what chooses the model has changed: the value, or without one the volume and the image. */}}
{{- define "pixrelay.live.hasOtherModel" -}}
{{- $this := list . "predictor" }}
{{- $model := .Values.predictor.model }}
{{- with include "pixrelay.live" $this | fromJson | dig "spec" "template" "spec" dict }}
{{- $old := dict }}
{{- range .volumes }}{{ if eq .name "model" }}{{ $old = omit . "name" }}{{ end }}{{ end }}
{{- $new := $.Values.predictor.modelVolume | default dict | toJson | fromJson }}
{{- $isSame := eq ((include "pixrelay.live.env" $this | fromJson).PIXRELAY_MODEL | default "") $model }}
{{- if and (not $model) $new }}
{{- /* The cluster adds defaults to a volume. */}}
{{- $isSame = and $isSame (deepEqual $old (mergeOverwrite (deepCopy $old) $new)) }}
{{- else if not $model }}
{{- $image := (include "pixrelay.image" $this | fromYaml).image }}
{{- $isSame = and $isSame (not $old) (contains (toJson $image) (toJson .containers)) }}
{{- end }}
{{- if not $isSame }}true{{ end }}
{{- end }}
{{- end }}

{{/* The protocol that was set by hand, if it is not the chart's. */}}
{{- define "pixrelay.live.protocol" -}}
{{- $this := list . "transformer" }}
{{- $isByHand := false }}
{{- range include "pixrelay.live" $this | fromJson | dig "metadata" "managedFields" list }}
{{- $isByHand = or $isByHand (and (not (contains "helm" .manager)) (contains "PREDICTOR_PROTOCOL" (toJson .fieldsV1))) }}
{{- end }}
{{- $protocol := (include "pixrelay.live.env" $this | fromJson).PREDICTOR_PROTOCOL | default "" }}
{{- if and $isByHand (ne $protocol .Values.transformer.predictorProtocol) }}{{ $protocol }}{{ end }}
{{- end }}

{{/* Chart 0.1.0 listed the variable itself, so leaving it would remove the value set by hand. */}}
{{- define "pixrelay.live.check" -}}
{{- $protocol := include "pixrelay.live.protocol" . }}
{{- if and $protocol (not (contains "envFrom" (include "pixrelay.live" (list . "transformer")))) }}
{{- fail (printf "PREDICTOR_PROTOCOL was set to %s by hand, and this upgrade would reset it. This once, add --set transformer.predictorProtocol=%[1]s" $protocol) }}
{{- end }}
{{- end }}

{{/* The data of our ConfigMaps that running pods use, by name. If the new pods never start, the old
ones must still be able to. */}}
{{- define "pixrelay.live.configMaps" -}}
{{- $ := first . }}
{{- $selector := include "pixrelay.selector" . | fromYaml }}
{{- $prefix := include "pixrelay.name" . }}
{{- $maps := dict }}
{{- range (lookup "apps/v1" "ReplicaSet" $.Release.Namespace "").items }}
{{- if and .spec.replicas (deepEqual $selector (omit (.spec.selector.matchLabels | default dict) "pod-template-hash")) }}
{{- range regexFindAll `"configMap(Ref)?":\{[^{}]*"name":"[^"]+` (toJson .spec.template) -1 }}
{{- $map := lookup "v1" "ConfigMap" $.Release.Namespace (splitList `"` . | last) }}
{{- $labels := dig "metadata" "labels" dict $map }}
{{- $isOurs := and (deepEqual $labels (merge dict $selector $labels)) (hasPrefix $prefix $map.metadata.name) }}
{{- if $isOurs }}{{ $_ := set $maps $map.metadata.name $map.data }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $maps }}
{{- end }}
