global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

scrape_configs:
  # One target for each replica and each runner server. Each reports for all of its processes.
  - job_name: corkserve
    # authorization: {credentials_file: /etc/prometheus/token}   # with api_server.auth_token
    static_configs:
      - targets: ["host.docker.internal:3000"]
