apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stopline
  namespace: stopline
  labels:
    app.kubernetes.io/name: stopline
spec:
  groups:
    - name: stopline
      rules:
        # Not counted: landed answers (they end cleanly), cancels (the caller asked) and shutdowns (they can resume).
        - alert: StoplineTruncatingAnswers
          expr: |
            sum by (namespace, caller) (increase(
              stopline_finished_by_caller_total{reason=~"max_tokens|context|time|repetition", landed="false"}[15m]
            ))
            / (sum by (namespace, caller) (increase(stopline_finished_by_caller_total[15m])) >= 20)
            > 0.05
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $value | humanizePercentage }} of the answers to {{ $labels.caller }} are truncated and not landed."

        - alert: StoplineDown
          expr: absent(up{job="stopline"} == 1)
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No stopline replica answers Prometheus.

        - alert: StoplineRestarting
          expr: changes(process_start_time_seconds{job="stopline"}[30m]) >= 2
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.pod }} restarted {{ $value }} times in 30 minutes."

        - alert: StoplineFailingCalls
          expr: |
            sum by (namespace) (rate(stopline_failed_total{status=~"internal|unavailable"}[5m]))
            / (sum by (namespace) (rate(stopline_failed_total[5m])) + sum by (namespace) (rate(stopline_finished_total[5m])))
            > 0.01
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: "{{ $value | humanizePercentage }} of calls fail by the server's fault."

        - alert: StoplineRefusingCalls
          expr: |
            sum by (namespace) (rate(stopline_failed_total{status="resource_exhausted"}[5m]))
            / (sum by (namespace) (rate(stopline_failed_total[5m])) + sum by (namespace) (rate(stopline_finished_total[5m])))
            > 0.05
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "{{ $value | humanizePercentage }} of calls are refused for lack of room."

        - alert: StoplineSlowFirstToken
          expr: |
            histogram_quantile(0.95, sum by (namespace, le) (rate(stopline_time_to_first_token_seconds_bucket[5m]))) > 10
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: One call in 20 waits more than 10 s for its first token.

        - alert: StoplineCacheTooSmall
          expr: |
            sum by (namespace, pod) (rate(stopline_preemptions_total[5m]))
            / sum by (namespace, pod) (rate(stopline_finished_total[5m]))
            > 0.1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.pod }} keeps recomputing requests that lost their place in the KV cache."
