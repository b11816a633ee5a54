{{- define "sandgate.selector" -}}
app.kubernetes.io/name: sandgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of an object. Takes the root context and a namespace. */}}
{{- define "sandgate.metadata" -}}
{{- $root := first . -}}
name: {{ $root.Release.Name | quote }}
namespace: {{ last . | quote }}
labels:
  {{- include "sandgate.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{- define "sandgate.sandboxNamespace" -}}
{{- $namespace := .Values.sandboxes.namespace | default (print .Release.Name "-sandboxes") -}}
{{- if eq $namespace .Release.Namespace -}}
{{- fail "sandboxes.namespace must differ from the gateway's own namespace" -}}
{{- end -}}
{{ $namespace }}
{{- end }}

{{/* A value as inline TOML. Helm's own toToml would write 200 as 200.0. */}}
{{- define "sandgate.toml" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
{{- range $key, $value := . }}{{ $parts = append $parts (print (toJson $key) " = " (include "sandgate.toml" $value)) }}{{ end -}}
{ {{ join ", " $parts }} }
{{- else if kindIs "slice" . -}}
{{- range . }}{{ $parts = append $parts (include "sandgate.toml" .) }}{{ end -}}
[{{ join ", " $parts }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}
