image:
  # The image is not published: build deploy/Dockerfile, push it to your registry and set this.
  repository: amserve
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

auth:
  # A Secret with "api-key", and optionally "read-only-key". Each is a space-separated list of keys.
  # Empty: the chart generates a key, and keeps it across upgrades.
  existingSecret: ""
  # A Secret with "keys.toml": named keys with roles, in addition to those. The servers apply a
  # change without a restart, once the kubelet has updated the volume.
  keysSecret: ""

tls:
  # A Secret with "tls.crt", "tls.key" and "ca.crt", as cert-manager writes it. Empty: no TLS.
  existingSecret: ""
  # If true, clients need a certificate signed by that "ca.crt" in addition to an API key.
  mutual: false

service:
  type: ClusterIP
  port: 50051
  # The same API over HTTP, with the same keys and TLS.
  httpPort: 50080

# Use "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0

# The data volume of a single server. Cluster replicas have no persistent volume.
persistence:
  size: 10Gi
  storageClass: ""  # default: the cluster's default class

# --max-memory is derived from the memory limit, and the thread count from the CPU limit.
resources:
  requests: {cpu: 1}  # the memory request defaults to its limit
  limits: {cpu: 2, memory: 4Gi}

# Time for in-flight requests to finish at shutdown. The pod's termination grace period is 40 s
# longer, to cover endpoint removal and closing the write-ahead logs.
graceSeconds: 20
# Startup probe timeout. The pod is restarted if recovery takes longer.
recoverySeconds: 1800

# Additional environment variables of `amserve serve`, such as {AMSERVE_MAX_PENDING: 4096}.
env: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []

cluster:
  # If true, run shards and replicas on NATS JetStream instead of a single server.
  enabled: false
  # Cannot be changed after installation.
  shards: 2
  # Replicas per shard. Can be changed at any time.
  replicas: 2
  nats:
    # NATS advises upgrading one release at a time: from 2.12, go through nats:2.14-alpine.
    image: nats:2.15-alpine
    # Each stream is replicated on three nodes.
    nodes: 3
    # A Secret with "password" (without a '), "tls.crt", "tls.key" and "ca.crt". The certificate
    # must allow server and client authentication, and match *.NAME-nats.NAMESPACE.svc.
    # Empty: the chart generates them, valid for ten years, and keeps them across upgrades.
    existingSecret: ""
    persistence:
      size: 20Gi
      storageClass: ""
    # GOMEMLIMIT is derived from the memory limit.
    resources:
      requests: {cpu: 500m}
      limits: {memory: 2Gi}

monitoring:
  # A PodMonitor and the alert rules, for the Prometheus Operator.
  operator: false
  # Labels that match your Prometheus's monitor and rule selectors.
  labels: {}
  # The dashboard, as a ConfigMap for Grafana's sidecar.
  dashboard: false

# The Job that `helm test` runs.
loadtest:
  args: [--rate, "1000", --duration, "60", --scopes, "10", --mix, "recall=8,filter=1,store=1"]
  deadlineSeconds: 900
  # With tls.mutual: a Secret with the client's "tls.crt" and "tls.key". Empty: the server's.
  tlsSecret: ""
  resources:
    requests: {cpu: 1, memory: 512Mi}
    limits: {memory: 1Gi}
