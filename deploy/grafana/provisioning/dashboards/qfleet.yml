apiVersion: 1
providers:
  - name: qfleet
    type: file
    options:
      path: /etc/grafana/dashboards
