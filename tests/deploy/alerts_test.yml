# For `promtool test rules`. Each rule has series that must raise it, and similar ones that must not.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="unstick",instance="gone"}', values: 1 0x9}
      - {series: 'up{job="unstick",instance="restarted"}', values: 1 1 0 0 1x6}
      - {series: 'up{job="other",instance="gone"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: UnstickDown}
      - eval_time: 3m
        alertname: UnstickDown
        exp_alerts:
          - exp_labels: {severity: critical, job: unstick, instance: gone}
            exp_annotations:
              summary: The coordinator at gone cannot be scraped.
              description: While it is away, engines get no new weights. Check it, its certificate and the token.

  - interval: 1m
    input_series:
      - {series: 'unstick_alarms{instance="c",run="a",kind="wrong_weights"}', values: 0 1x4 0x4}
      - {series: 'unstick_alarms{instance="c",run="a",kind="replicas_disagree"}', values: 0x10}
      - {series: 'unstick_alarms{instance="c",run="b",kind="masters_frozen"}', values: 0 1x9}
      - {series: 'unstick_alarms{instance="c",run="b",kind="subscriber_lagging"}', values: 0 0 0 1 0x6}
      # One more than the series show, from the seventh minute on.
      - {series: 'unstick_alarms_standing{instance="c"}', values: 0 2 2 3 2 2 1 2x3}
    alert_rule_test:
      - {eval_time: 0m, alertname: UnstickWrongWeights}
      - eval_time: 1m
        alertname: UnstickWrongWeights
        exp_alerts:
          - exp_labels: {severity: critical, instance: c, run: a, kind: wrong_weights}
            exp_annotations:
              summary: Run a has the alarm wrong_weights.
              description: Someone computes with other weights than they should. `unstick doctor` says who.
      - {eval_time: 6m, alertname: UnstickWrongWeights}
      - {eval_time: 2m, alertname: UnstickAlarm}
      - eval_time: 3m
        alertname: UnstickAlarm
        exp_alerts:
          - exp_labels: {severity: warning, instance: c, run: b, kind: masters_frozen}
            exp_annotations:
              summary: Run b has the alarm masters_frozen.
              description: "`unstick doctor` gives the likely cause and the fix."
      - {eval_time: 6m, alertname: UnstickAlarmWithoutSeries}
      - eval_time: 9m
        alertname: UnstickAlarmWithoutSeries
        exp_alerts:
          - exp_labels: {severity: warning, instance: c}
            exp_annotations:
              summary: An alarm stands that no run's metrics show.
              description: Only the runs that committed last have series. `unstick doctor` shows all.

  - interval: 1m
    input_series:
      - {series: 'unstick_sidecar_up{sidecar="lost"}', values: 1 0x70}
      - {series: 'unstick_sidecar_up{sidecar="restarted"}', values: 1 1 1 0 1x67}
    alert_rule_test:
      - eval_time: 3m
        alertname: UnstickSidecarLost
        exp_alerts:
          - exp_labels: {severity: warning, sidecar: lost}
            exp_annotations:
              summary: Sidecar lost was lost within the last hour.
              description: "`unstick status` says why. Loads fail if no other holds its shards."
      - {eval_time: 65m, alertname: UnstickSidecarLost}

  - interval: 1m
    input_series:
      - {series: 'unstick_sidecar_disk_failing{sidecar="full"}', values: 0 1x4 0}
      - {series: 'unstick_sidecar_disk_failing{sidecar="once"}', values: 0 0 0 1 0 0 0}
    alert_rule_test:
      - eval_time: 3m
        alertname: UnstickDiskFailing
        exp_alerts:
          - exp_labels: {severity: warning, sidecar: full}
            exp_annotations:
              summary: Sidecar full cannot write weights to its disk.
              description: A restart would lose the current version. `unstick status` says why.
      - {eval_time: 6m, alertname: UnstickDiskFailing}

  - interval: 1m
    input_series:
      - {series: 'unstick_weights_held{run="served"}', values: 1 0x15}
      - {series: 'unstick_subscribers{run="served"}', values: 2x16}
      - {series: 'unstick_weights_held{run="finished"}', values: 0x16}
      - {series: 'unstick_subscribers{run="finished"}', values: 0x16}
      - {series: 'unstick_weights_held{run="sound"}', values: 1x16}
      - {series: 'unstick_subscribers{run="sound"}', values: 2x16}
    alert_rule_test:
      - {eval_time: 10m, alertname: UnstickWeightsGone}
      - eval_time: 11m
        alertname: UnstickWeightsGone
        exp_alerts:
          - exp_labels: {severity: warning, run: served}
            exp_annotations:
              summary: The current version of run served cannot be loaded.
              description: An engine that restarts now gets no weights until the trainer publishes again.

  - interval: 1m
    input_series:
      - {series: 'unstick_commit_timestamp_seconds{run="stalled"}', values: 0x70}
      - {series: 'unstick_publishers_connected{run="stalled"}', values: 8x70}
      - {series: 'unstick_commit_timestamp_seconds{run="finished"}', values: 0x70}
      - {series: 'unstick_publishers_connected{run="finished"}', values: 0x70}
      - {series: 'unstick_commit_timestamp_seconds{run="sound"}', values: 0+60x70}
      - {series: 'unstick_publishers_connected{run="sound"}', values: 8x70}
    alert_rule_test:
      - {eval_time: 60m, alertname: UnstickRunStalled}
      - eval_time: 61m
        alertname: UnstickRunStalled
        exp_alerts:
          - exp_labels: {severity: warning, run: stalled}
            exp_annotations:
              summary: Run stalled has a trainer, but no new version for an hour.
              description: "`unstick status` shows the ranks that a step waits for, and the last refusal."
