{{- if .Values.sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "sandgate.sandboxNamespace" . | quote }}
  labels:
    {{- include "sandgate.selector" . | nindent 4 }}
{{- end }}
