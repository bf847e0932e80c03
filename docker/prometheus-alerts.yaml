# Alerting rules for Prometheus. The runbook in docs/monitoring.md says what to do about each.
groups:
  - name: kiln
    rules:
      - alert: KilnNoReadyReplica
        expr: absent(kiln_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica is ready, so every job compiles for itself."
      - alert: KilnReplicaNotReady
        expr: kiln_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its not_ready event has the cause."
      - alert: KilnCertificateExpiring
        expr: kiln_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.file }} of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}."
      - alert: KilnReloadFailing
        expr: kiln_reload_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its {{ $labels.file }}. Its reload_failed event has the cause."
      - alert: KilnWorkersLost
        expr: increase(kiln_worker_restarts_total{reason=~"died|stalled"}[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} have {{ $labels.reason }}."
      - alert: KilnCompilesFailing
        expr: increase(kiln_request_errors_total{cause="internal"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A graph crashed the compiler of {{ $labels.instance }}, or passed a limit."
      - alert: KilnStoreFailing
        expr: rate(kiln_store_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.store }} store of {{ $labels.instance }} is slow, full or down."
      - alert: KilnQueueFull
        expr: rate(kiln_request_errors_total{cause="busy"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns compiles away, for a full queue or a quota."
      - alert: KilnRequestsSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(kiln_request_seconds_bucket[5m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Graphs wait over 20 s at {{ $labels.instance }}."
      - alert: KilnCallersDenied
        expr: rate(kiln_request_errors_total{cause="denied"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Callers keep showing {{ $labels.instance }} no token, or a wrong one."
      - alert: KilnConnectionsNearLimit
        expr: kiln_connections / kiln_max_connections > 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files."
      - alert: KilnLogStalled
        expr: rate(kiln_log_lines_dropped_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Nothing reads the log of {{ $labels.instance }}."
