# Prometheus and Grafana for a `corkserve serve` on this host, at port 3000.
#
#     docker compose -f deploy/compose.yaml up
#
# The dashboard is then at http://localhost:3001/d/corkserve, to view with no login.
services:
  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
  grafana:
    image: grafana/grafana:11.1.0
    ports: ["127.0.0.1:3001:3000"]
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboard.json:/var/lib/grafana/dashboards/corkserve.json:ro
