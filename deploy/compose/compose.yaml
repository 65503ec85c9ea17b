# One server with Prometheus and Grafana. See docs/operations.md.
name: amserve

services:
  amserve:
    extends: {file: common.yaml, service: server}
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:50080:50080"]
    volumes: ["data:/data"]

  loadtest:
    extends: {file: common.yaml, service: loadtest}
    environment:
      AMSERVE_ADDRESS: amserve:50051
    depends_on:
      amserve: {condition: service_healthy}

  prometheus:
    extends: {file: common.yaml, service: prometheus}
    volumes: ["./targets.yml:/etc/prometheus/targets.yml:ro"]

  grafana:
    extends: {file: common.yaml, service: grafana}

volumes:
  data:
  prometheus:
  grafana:
