# The coordinator judges the figures itself, by its --alarm-* limits. These rules pass its alarms
# on, and add what it cannot see or does not count as one.
groups:
  - name: unstick
    rules:
      - alert: UnstickDown
        expr: up{job="unstick"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator at {{ $labels.instance }} cannot be scraped."
          description: While it is away, engines get no new weights. Check it, its certificate and the token.

      - alert: UnstickWrongWeights
        expr: unstick_alarms{kind=~"wrong_weights|replicas_disagree"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has the alarm {{ $labels.kind }}."
          description: Someone computes with other weights than they should. `unstick doctor` says who.

      - alert: UnstickAlarm
        expr: unstick_alarms{kind!~"wrong_weights|replicas_disagree|sidecar_lost"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has the alarm {{ $labels.kind }}."
          description: "`unstick doctor` gives the likely cause and the fix."

      - alert: UnstickAlarmWithoutSeries
        expr: unstick_alarms_standing > sum without (run, kind) (unstick_alarms)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An alarm stands that no run's metrics show.
          description: Only the runs that committed last have series. `unstick doctor` shows all.

      # A lost sidecar keeps its series until one of its name is back, and a finished job's never is.
      - alert: UnstickSidecarLost
        expr: unstick_sidecar_up == 0 and max_over_time(unstick_sidecar_up[1h]) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Sidecar {{ $labels.sidecar }} was lost within the last hour."
          description: "`unstick status` says why. Loads fail if no other holds its shards."

      - alert: UnstickDiskFailing
        expr: unstick_sidecar_disk_failing == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Sidecar {{ $labels.sidecar }} cannot write weights to its disk."
          description: A restart would lose the current version. `unstick status` says why.

      - alert: UnstickWeightsGone
        expr: unstick_weights_held == 0 and unstick_subscribers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The current version of run {{ $labels.run }} cannot be loaded."
          description: An engine that restarts now gets no weights until the trainer publishes again.

      - alert: UnstickRunStalled
        expr: time() - unstick_commit_timestamp_seconds > 3600 and unstick_publishers_connected > 0
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has a trainer, but no new version for an hour."
          description: "`unstick status` shows the ranks that a step waits for, and the last refusal."
