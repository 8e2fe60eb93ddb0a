# For `promtool test rules`. "0+9x40" is a counter that rises by 9 a minute for 40 minutes.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: Only a busy caller whose answers are cut open is named
    interval: 1m
    input_series:
      - {series: 'stopline_finished_by_caller_total{caller="cut",reason="eos",landed="false"}', values: 0+9x40}
      - {series: 'stopline_finished_by_caller_total{caller="cut",reason="max_tokens",landed="false"}', values: 0+1x40}
      - {series: 'stopline_finished_by_caller_total{caller="seldom",reason="eos",landed="false"}', values: 0+99x40}
      - {series: 'stopline_finished_by_caller_total{caller="seldom",reason="time",landed="false"}', values: 0+1x40}
      - {series: 'stopline_finished_by_caller_total{caller="lands",reason="max_tokens",landed="true"}', values: 0+9x40}
      - {series: 'stopline_finished_by_caller_total{caller="cancels",reason="cancelled",landed="false"}', values: 0+9x40}
      - {series: 'stopline_finished_by_caller_total{caller="quiet",reason="context",landed="false"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: StoplineTruncatingAnswers, eval_time: 5m}
      - alertname: StoplineTruncatingAnswers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, caller: cut}
            exp_annotations: {summary: 10% of the answers to cut are truncated and not landed.}

  - name: One replica is enough
    interval: 1m
    input_series:
      - {series: 'up{job="stopline",pod="a"}', values: 0+0x20}
      - {series: 'up{job="stopline",pod="b"}', values: 1+0x10 0+0x9}
    alert_rule_test:
      - {alertname: StoplineDown, eval_time: 10m}
      - alertname: StoplineDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No stopline replica answers Prometheus.}

  - name: The second restart is reported
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="stopline",pod="a"}', values: 0+0x4 300+0x4 600+0x9}
    alert_rule_test:
      - {alertname: StoplineRestarting, eval_time: 8m}
      - alertname: StoplineRestarting
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: stopline, pod: a}
            exp_annotations: {summary: a restarted 2 times in 30 minutes.}

  - name: The mistakes of callers, and a healthy server, raise nothing
    interval: 1m
    input_series:
      - {series: 'stopline_finished_total{reason="eos"}', values: 0+60x30}
      - {series: 'stopline_failed_total{status="invalid_argument"}', values: 0+39x30}
      - {series: 'stopline_failed_total{status="resource_exhausted"}', values: 0+1x30}
      - {series: 'stopline_failed_total{status="internal"}', values: 0+0x30}
      - {series: stopline_preemptions_total, values: 0+1x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+59x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="30.0"}', values: 0+60x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: StoplineFailingCalls, eval_time: 25m}
      - {alertname: StoplineRefusingCalls, eval_time: 25m}
      - {alertname: StoplineSlowFirstToken, eval_time: 25m}
      - {alertname: StoplineCacheTooSmall, eval_time: 25m}

  - name: A server in trouble
    interval: 1m
    input_series:
      - {series: 'stopline_finished_total{pod="a",reason="eos"}', values: 0+70x30}
      - {series: 'stopline_failed_total{pod="a",status="resource_exhausted"}', values: 0+25x30}
      - {series: 'stopline_failed_total{pod="a",status="internal"}', values: 0+5x30}
      - {series: 'stopline_preemptions_total{pod="a"}', values: 0+20x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="10.0"}', values: 0+35x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="30.0"}', values: 0+70x30}
      - {series: 'stopline_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+70x30}
    alert_rule_test:
      - alertname: StoplineFailingCalls
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 5% of calls fail by the server's fault.}
      - alertname: StoplineRefusingCalls
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 25% of calls are refused for lack of room.}
      - alertname: StoplineSlowFirstToken
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: One call in 20 waits more than 10 s for its first token.}
      - alertname: StoplineCacheTooSmall
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a}
            exp_annotations: {summary: a keeps recomputing requests that lost their place in the KV cache.}
