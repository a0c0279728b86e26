{{- range $name := include "pixrelay.services" . | splitList " " }}
{{- $this := list $ $name }}
{{- $maps := include "pixrelay.live.configMaps" $this | fromJson }}
{{- $names := include "pixrelay.configNames" $this | fromYaml }}
{{- range $purpose, $data := include "pixrelay.configData" $this | fromJson }}
{{- $_ := set $maps (get $names $purpose) $data }}
{{- end }}
{{- range $mapName, $data := $maps }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $mapName }}
  labels: {{- include "pixrelay.labels" $this | nindent 4 }}
data: {{ toJson $data }}
{{- end }}
{{- end }}
