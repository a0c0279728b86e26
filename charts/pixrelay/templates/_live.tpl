{{/* These templates read the running release from the cluster. Under `helm template` they find nothing. */}}

{{/* The running number of replicas, for a Deployment that an autoscaler takes over from Helm.
If Helm stopped setting the field, Kubernetes would reset it to 1. If Helm never set it, this is
empty, so that a rollback can't bring back an old number. */}}
{{- define "pixrelay.live.replicas" -}}
{{- $live := lookup "apps/v1" "Deployment" (first .).Release.Namespace (include "pixrelay.name" .) }}
{{- $wasUnstated := dig "metadata" "annotations" "pixrelay/replicas" "" $live }}
{{- $isHelms := false }}
{{- range dig "metadata" "managedFields" list $live }}
{{- $resets := or (eq .operation "Update") (hasKey (dig "f:spec" dict .fieldsV1) "f:replicas") }}
{{- $isHelms = or $isHelms (and (contains "helm" .manager) $resets) }}
{{- end }}
{{- if and $isHelms (not $wasUnstated) }}{{ int $live.spec.replicas }}{{ end }}
{{- end }}

{{/* The data of our ConfigMaps that running pods use, by name. An upgrade keeps them, so that the
old pods can restart even if the new ones never start. */}}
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
