# Two shards of two replicas on three NATS nodes, with Prometheus and Grafana. See docs/operations.md.
name: amserve-cluster

x-mounts:
  - &nats-config ../helm/amserve/files/nats.conf:/etc/nats/nats.conf:ro
  - &tls nats-tls:/tls:ro

x-nats: &nats
  extends: {file: common.yaml, service: hardened}
  # NATS advises upgrading one release at a time, so NATS_IMAGE can select an intermediate one.
  image: ${NATS_IMAGE:-nats:2.15-alpine}
  # Differs from the replicas' user, so that they cannot read the private key.
  user: "10002:10002"
  command: [nats-server, --config, /etc/nats/nats.conf]
  mem_limit: 1g
  stop_grace_period: 60s
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    start_period: 30m
  depends_on:
    setup: {condition: service_completed_successfully}

x-nats-variables: &nats-variables
  NATS_QUOTED_PASSWORD: "'${NATS_PASSWORD:?set it to a password for NATS}'"
  NATS_ROUTES: '["nats://nats-0:6222", "nats://nats-1:6222", "nats://nats-2:6222"]'
  # 3/4 of mem_limit. Go treats it as a soft limit, and only for memory that it manages.
  GOMEMLIMIT: 768MiB

x-replica: &replica
  extends: {file: common.yaml, service: server}
  volumes: [*tls]
  depends_on:
    nats-0: &healthy {condition: service_healthy}
    nats-1: *healthy
    nats-2: *healthy

x-cluster: &cluster
  AMSERVE_NATS: tls://nats-0:4222,tls://nats-1:4222,tls://nats-2:4222
  AMSERVE_NATS_MONITOR: http://nats-0:8222,http://nats-1:8222,http://nats-2:8222
  AMSERVE_NATS_USER: amserve
  AMSERVE_NATS_PASSWORD: ${NATS_PASSWORD}
  AMSERVE_NATS_TLS_CA: /tls/ca.crt
  AMSERVE_NATS_REPLICAS: "3"
  AMSERVE_SHARDS: "2"
  # Holds exact keys and downloaded checkpoints. /tmp is a tmpfs, which counts towards the memory limit.
  TMPDIR: /data

services:
  # The only service that runs as root. It runs once, without a network, to chown new volumes.
  setup:
    extends: {file: common.yaml, service: local-image}
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    restart: "no"
    entrypoint: [sh, /nats-setup.sh, "10002:10002", /tls, /nats-0, /nats-1, /nats-2]
    volumes:
      - ./nats-setup.sh:/nats-setup.sh:ro
      - nats-tls:/tls
      - nats-0:/nats-0
      - nats-1:/nats-1
      - nats-2:/nats-2

  nats-0:
    <<: *nats
    environment: {<<: *nats-variables, NATS_NAME: nats-0}
    volumes: [*nats-config, *tls, "nats-0:/data"]
  nats-1:
    <<: *nats
    environment: {<<: *nats-variables, NATS_NAME: nats-1}
    volumes: [*nats-config, *tls, "nats-1:/data"]
  nats-2:
    <<: *nats
    environment: {<<: *nats-variables, NATS_NAME: nats-2}
    volumes: [*nats-config, *tls, "nats-2:/data"]

  amserve-0a:
    <<: *replica
    environment: {<<: *cluster, AMSERVE_SHARD: "0"}
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:50080:50080"]
  amserve-0b:
    <<: *replica
    environment: {<<: *cluster, AMSERVE_SHARD: "0"}
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:50081:50080"]
  amserve-1a:
    <<: *replica
    environment: {<<: *cluster, AMSERVE_SHARD: "1"}
    ports: ["127.0.0.1:50053:50051", "127.0.0.1:50082:50080"]
  amserve-1b:
    <<: *replica
    environment: {<<: *cluster, AMSERVE_SHARD: "1"}
    ports: ["127.0.0.1:50054:50051", "127.0.0.1:50083:50080"]

  loadtest:
    extends: {file: common.yaml, service: loadtest}
    environment:
      AMSERVE_ADDRESS: amserve-0a:50051,amserve-0b:50051,amserve-1a:50051,amserve-1b:50051
    depends_on: {amserve-0a: *healthy, amserve-1a: *healthy}

  prometheus:
    extends: {file: common.yaml, service: prometheus}
    volumes: ["./cluster-targets.yml:/etc/prometheus/targets.yml:ro"]

  grafana:
    extends: {file: common.yaml, service: grafana}

volumes:
  nats-tls:
  nats-0:
  nats-1:
  nats-2:
  prometheus:
  grafana:
