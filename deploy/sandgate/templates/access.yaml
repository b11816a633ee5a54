{{- $sandboxes := include "sandgate.sandboxNamespace" . }}
{{- $direct := ne (.Values.config.backends.cluster.resource | default "pod") "sandbox" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sandgate.metadata" (list . $sandboxes) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch{{ if $direct }}, create, delete{{ end }}]
  {{- if not $direct }}
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  # Which of the two verbs a WebSocket needs depends on the server's version.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Callers' registry logins, and the marks of the repositories that need one.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create]
  {{- if or .Values.networkPolicy.enabled .Values.config.backends.cluster.network_policy }}
  # The gateway writes its sandboxes' policies.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, update]
  {{- end }}
  # Pulling images ahead of a run.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get, list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sandgate.metadata" (list . $sandboxes) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name | quote }}, namespace: {{ .Release.Namespace | quote }}}
