global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: qfleet
    http_sd_configs:
      - url: http://discovery:9465/ # `qfleet discover`
        refresh_interval: 5s
