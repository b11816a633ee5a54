{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tlsSecret) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "sandgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sandgate.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # They would set SANDGATE_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "sandgate.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          command: [sandgate, serve]
          # Variables and not flags, so that commands run through `kubectl exec` have them too.
          env:
            - {name: SANDGATE_LISTEN, value: "0.0.0.0:8080"}
            - {name: SANDGATE_CONFIG, value: /config/sandgate.toml}
            - {name: SANDGATE_DATA_DIR, value: /data/sandgate}
            - {name: SANDGATE_DRAIN_TIMEOUT, value: "100"}
            - {name: DATABASE_URL, valueFrom: {secretKeyRef: {{ toJson .Values.databaseUrl }}}}
            - {name: SANDGATE_ADMIN_KEY, valueFrom: {secretKeyRef: {{ toJson .Values.adminKey }}}}
            {{- if .Values.tlsSecret }}
            - {name: SANDGATE_TLS_CERT, value: /tls/tls.crt}
            - {name: SANDGATE_TLS_KEY, value: /tls/tls.key}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe: {httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}, periodSeconds: 1, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http, scheme: {{ $scheme }}}, timeoutSeconds: 5, failureThreshold: 6}
          # Requests keep arriving until every node has dropped this replica from the Service.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: scratch, mountPath: /data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        - {name: scratch, emptyDir: {}}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "sandgate.selector" . | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sandgate.metadata" (list . .Release.Namespace) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sandgate.selector" . | nindent 6 }}
