# Built from docker/Dockerfile, as in registry.example.com/sandgate:0.1.0. Required.
image: ""
imagePullSecrets: []

# Both come from Secrets that you make, so no value here is secret.
databaseUrl: {name: sandgate, key: database-url}
adminKey: {name: sandgate, key: admin-key}
# A Secret of the type kubernetes.io/tls. With it, the gateway serves HTTPS only, and follows renewals.
tlsSecret: ""
# More variables for the gateway, as in a container's `env`.
env: []

sandboxes:
  # Default: <release>-sandboxes. Never the gateway's own, since whoever may create pods can read secrets.
  namespace: ""
  createNamespace: true
  # Secrets in that namespace, as in [{name: registry}]. If `image` is private, sandboxes without a shell
  # need one to pull it. Every caller can run any image that these logins can read.
  imagePullSecrets: []

# The configuration file, in YAML. The chart fills in `kind`, `namespace`, `agent_image`,
# `network_policy` and `egress` of the backend `cluster`.
config:
  backends:
    cluster:
      resource: pod

# The gateway writes the policies from these values.
networkPolicy:
  enabled: true
  # Where sandboxes may send DNS queries.
  dns:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      podSelector: {matchLabels: {k8s-app: kube-dns}}
  # Opens public addresses, less `blockedRanges`.
  internet: true
  # Public ranges that belong to your cluster. Private and link-local ones are always blocked.
  blockedRanges: []
  # Egress rules for what sandboxes may reach besides, such as a model server.
  allow: []

replicas: 2
service: {type: ClusterIP, port: 8080, annotations: {}}
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
