apiVersion: 1
providers:
  - name: corkserve
    type: file
    options:
      path: /var/lib/grafana/dashboards
