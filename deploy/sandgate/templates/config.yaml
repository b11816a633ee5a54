{{- $image := required "set `image` to your build of docker/Dockerfile" .Values.image }}
{{- if .Values.config.backends.cluster.namespace }}
{{- fail "set sandboxes.namespace, not config.backends.cluster.namespace" }}
{{- end }}
{{- $cluster := dict "kind" "kubernetes" "namespace" (include "sandgate.sandboxNamespace" .) "agent_image" $image "network_policy" .Values.networkPolicy.enabled }}
{{- $config := mergeOverwrite (dict "backends" (dict "cluster" $cluster)) (deepCopy .Values.config) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
data:
  sandgate.toml: |
    {{- range $key, $value := $config }}
    {{ toJson $key }} = {{ include "sandgate.toml" $value }}
    {{- end }}
