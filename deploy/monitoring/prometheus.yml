# Put ca.crt and stats.token beside this file, and name your coordinator as its certificate does.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: unstick # UnstickDown looks for this name.
    scheme: https
    tls_config: {ca_file: ca.crt}
    authorization: {credentials_file: stats.token}
    static_configs:
      - targets: ["coordinator:7317"]
