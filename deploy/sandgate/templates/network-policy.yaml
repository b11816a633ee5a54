{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $sandboxes := include "sandgate.sandboxNamespace" $ }}
# The gateway reaches sandboxes through the API server, so nothing at all need come in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $.Release.Name }}-isolate, namespace: {{ $sandboxes | quote }}}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/managed-by: sandgate}}
  policyTypes: [Ingress, Egress]
---
{{- $v4 := list "0.0.0.0/8" "10.0.0.0/8" "100.64.0.0/10" "168.63.129.16/32" "169.254.0.0/16" "172.16.0.0/12" "192.0.0.0/24" "192.168.0.0/16" "198.18.0.0/15" "224.0.0.0/3" }}
{{- $v6 := list }}
{{- range .blockedRanges }}
{{- if contains ":" . }}{{ $v6 = append $v6 . }}{{ else }}{{ $v4 = append $v4 . }}{{ end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $.Release.Name }}-egress, namespace: {{ $sandboxes | quote }}}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/managed-by: sandgate, sandgate/network: "true"}}
  policyTypes: [Egress]
  egress:
    {{- with .dns }}
    - to: {{ toJson . }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
    {{- if .internet }}
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson $v4 }}}
        {{- /* A cluster's IPv6 addresses are often public, so the internet opens only once they are named. */}}
        {{- with $v6 }}
        - ipBlock: {cidr: "2000::/3", except: {{ toJson . }}}
        {{- end }}
    {{- end }}
    {{- with .allow }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
