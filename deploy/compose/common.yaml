# Base services for compose.yaml and cluster.yaml.
x-api-key: &api-key
  AMSERVE_API_KEY: ${AMSERVE_API_KEY:?set it to a secret of 8 characters or more}

services:
  hardened: &hardened
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    logging: {driver: local}

  local-image: &local-image
    <<: *hardened
    build: {context: ../.., dockerfile: deploy/Dockerfile}

  server:
    <<: *local-image
    environment:
      <<: *api-key
      # Peak use is 7/3 of this: the channels, a checkpoint's copy, and 1/3 for pending requests.
      AMSERVE_MAX_MEMORY: 1536Mi
      AMSERVE_GRACE: "20"
      AMSERVE_KEYS_FILE: ${AMSERVE_KEYS_FILE:-}
    # A directory, because a mounted file would not follow an editor that replaces it.
    volumes: ["./keys:/keys:ro"]
    mem_limit: 4g
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, amserve, health]
      interval: 10s
      timeout: 10s
      start_period: 30m

  loadtest:
    <<: *local-image
    profiles: [loadtest]
    restart: "no"
    environment: *api-key
    entrypoint: [amserve, loadtest]
    command: [--rate, "1000", --duration, "60", --scopes, "10", --mix, "recall=8,filter=1,store=1"]
    mem_limit: 1g

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/amserve/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    mem_limit: 1g

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.1
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/amserve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasources.yml:/etc/grafana/provisioning/datasources/amserve.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/amserve.yml:ro
      - ../helm/amserve/files/dashboard.json:/etc/grafana/dashboards/amserve.json:ro
      - grafana:/var/lib/grafana
    mem_limit: 1g
