# Prometheus rules. They expect the scrape job to be named "amserve".
groups:
  - name: amserve
    rules:
      - alert: AmserveDown
        expr: (up{job="amserve"} or absent(up{job="amserve"}) - 1) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "amserve {{ $labels.instance }} is stopped, unreachable or still recovering."

      - alert: AmserveDamagedChannel
        expr: amserve_damaged_channels > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot open {{ $value }} channels. Its log names them."

      # Client errors, such as INVALID_ARGUMENT or NOT_FOUND, are excluded.
      - alert: AmserveCallsFailing
        expr: |
          sum by (instance) (rate(amserve_errors_total{reason=~"INTERNAL|UNAVAILABLE|CORRUPT_DATA|DEADLINE_EXCEEDED|CUT_OFF"}[5m]))
            / sum by (instance) (rate(amserve_call_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls."

      - alert: AmserveShedding
        expr: sum by (instance) (rate(amserve_errors_total{reason="OVERLOADED"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sheds {{ $value | humanize }} calls per second."

      - alert: AmserveSlowRecalls
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(amserve_call_seconds_bucket{call="recall"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "p99 recall latency on {{ $labels.instance }} is {{ $value | humanizeDuration }}."

      - alert: AmserveSlowLog
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(amserve_sync_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "p99 log sync latency on {{ $labels.instance }} is {{ $value | humanizeDuration }}."

      - alert: AmserveMemoryNearlyFull
        expr: amserve_memory_reserved_bytes / amserve_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Channels on {{ $labels.instance }} use {{ $value | humanizePercentage }} of --max-memory."

      # Load test channels are excluded, because they are created at full capacity.
      - alert: AmserveChannelNearlyFull
        expr: amserve_channel_entries{channel!~"loadtest-[0-9a-f]{16}"} / amserve_channel_capacity > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Channel {{ $labels.channel }} is {{ $value | humanizePercentage }} full."

      # A checkpoint is due once the log exceeds both 64 MiB and the channel's own size.
      - alert: AmserveCheckpointsBehind
        expr: amserve_channel_log_bytes / clamp_min(amserve_channel_bytes, 64 * 2^20) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The log of {{ $labels.channel }} on {{ $labels.instance }} is not being truncated. Check free disk space."

      - alert: AmserveKeysRefused
        expr: sum by (instance) (rate(amserve_errors_total{reason=~"UNAUTHENTICATED|PERMISSION_DENIED"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanize }} calls per second. Its audit log names the clients."

      - alert: AmserveKeysFileInvalid
        expr: amserve_keys_file_invalid > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} still uses its previous keys, so a revocation has not applied."

      - alert: AmserveLearnerDegraded
        expr: amserve_channel_rolling_error / avg_over_time(amserve_channel_rolling_error[1d]) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The error of {{ $labels.channel }} is over twice its mean of the last day."

      # 15 s is the default of --max-staleness.
      - alert: AmserveReplicaCutOff
        expr: amserve_replica_staleness_seconds > 15
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has been stale for {{ $value | humanizeDuration }}."
