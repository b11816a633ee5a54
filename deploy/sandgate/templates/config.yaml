{{- $image := required "set `image` to your build of docker/Dockerfile" .Values.image }}
{{- if .Values.config.backends.cluster.namespace }}
{{- fail "set sandboxes.namespace, not config.backends.cluster.namespace" }}
{{- end }}
{{- $policy := .Values.networkPolicy }}
{{- $egress := dict "dns" ($policy.dns | default list) "internet" ($policy.internet | default false) "blocked_ranges" ($policy.blockedRanges | default list) "allow" ($policy.allow | default list) }}
{{- $cluster := dict "kind" "kubernetes" "namespace" (include "sandgate.sandboxNamespace" .) "agent_image" $image "network_policy" $policy.enabled "egress" $egress }}
{{- $config := mergeOverwrite (dict "backends" (dict "cluster" $cluster)) (deepCopy .Values.config) }}
{{- with .Values.sandboxes.imagePullSecrets }}
{{- $secrets := concat (dig "template" "spec" "imagePullSecrets" list $config.backends.cluster) . | uniq }}
{{- $_ := mergeOverwrite $config.backends.cluster (dict "template" (dict "spec" (dict "imagePullSecrets" $secrets))) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
data:
  sandgate.toml: |
    {{- range $key, $value := $config }}
    {{ toJson $key }} = {{ include "sandgate.toml" $value }}
    {{- end }}
