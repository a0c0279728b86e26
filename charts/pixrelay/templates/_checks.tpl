{{/* Refuses values for a repository with which the predictor could not start, or its pods would
differ from each other. It is called with the predictor's values. */}}
{{- define "pixrelay.checkRepository" -}}
{{- $control := .modelControl | default "none" }}
{{- $place := .modelRepository | default "" | trimPrefix "file://" }}
{{- if and $place (or .model .modelName .classLabels) }}
{{- fail "predictor.modelRepository takes the place of predictor.model, modelName and classLabels: set those to \"\"" }}
{{- end }}
{{- if and (ne $control "none") (not $place) }}
{{- fail "predictor.modelControl needs predictor.modelRepository" }}
{{- end }}
{{- $isOnVolume := or .volumeMounts (and .modelVolume (hasPrefix "/mnt/models/" (print $place "/"))) }}
{{- if and $place (not (contains "://" $place)) (not $isOnVolume) }}
{{- fail (printf "predictor.modelRepository is the folder %s, where no volume is mounted: set predictor.modelVolume, which appears at /mnt/models. For a folder in the image, put --model-repository in predictor.args" $place) }}
{{- end }}
{{- if and .loadModels (not (has $control (list "explicit" "lazy"))) }}
{{- fail "predictor.loadModels needs predictor.modelControl explicit or lazy" }}
{{- end }}
{{- if and .maxLoadedModels (ne $control "lazy") }}
{{- fail "predictor.maxLoadedModels needs predictor.modelControl=lazy" }}
{{- end }}
{{- $hasSeveralPods := or .autoscaling.enabled (kindIs "invalid" .replicas) (gt (int .replicas) 1) }}
{{- $namesModels := or .loadModels (regexMatch "(?i)load[-_]model" (toJson (list .args .env))) }}
{{- if and (eq $control "explicit") $hasSeveralPods (not $namesModels) }}
{{- fail "with predictor.modelControl=explicit, a call to load a model reaches only one of several pods: use poll or lazy, or name every pod's models in predictor.loadModels" }}
{{- end }}
{{- end }}

{{/* Refuses values with which nothing could be recorded, or the models could no longer be read.
It is called with (list $ SERVICE RECORD), the values of the service that records. */}}
{{- define "pixrelay.checkRecord" -}}
{{- $ := first . }}
{{- $service := index . 1 }}
{{- $record := last . }}
{{- $place := trimPrefix "file://" $record.place }}
{{- $isOnVolume := or $service.volumeMounts (and $record.volume (hasPrefix "/mnt/recording/" (print $place "/"))) }}
{{- if not (or (contains "://" $place) $isOnVolume) }}
{{- fail (printf "record.place is the folder %s, where no volume is mounted: set record.volume, which appears at /mnt/recording" $place) }}
{{- end }}
{{- if gt (list $service.storageSecretName $record.storageSecretName | compact | uniq | len) 1 }}
{{- fail "without a transformer the predictor records, and it has one set of variables: give record.storageSecretName and predictor.storageSecretName the same Secret" }}
{{- end }}
{{- $account := include "pixrelay.newAccount" $ | default $.Values.serviceAccountName }}
{{- $isAlone := not (contains " " (include "pixrelay.services" $)) }}
{{- if and $isAlone (gt (list $account $record.serviceAccountName | compact | uniq | len) 1) }}
{{- fail "a pod has one account, and this release has one service: leave out record.serviceAccountName, and give the release's account both roles" }}
{{- end }}
{{- end }}
