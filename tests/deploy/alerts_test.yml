# For `promtool test rules`: each alert fires for the one server with its fault, and none for "well".
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="redshard",instance="down"}', values: 0x80}
      - {series: 'redshard_replica_ready{instance="halved",replica="1"}', values: 0x80}
      - {series: 'redshard_engine_restarts_total{instance="restarted"}', values: 0x60 1x20}
      - {series: 'redshard_requests_running{instance="stalled"}', values: 2x80}
      - {series: 'redshard_step_seconds_count{instance="stalled",kind="decode"}', values: 9x80}
      - {series: 'redshard_requests_total{instance="failing",outcome="error"}', values: 0+1x80}
      - {series: 'redshard_requests_total{instance="failing",outcome="stop"}', values: 0+9x80}
      - {series: 'redshard_requests_waiting{instance="full"}', values: 9x80}
      - {series: 'redshard_request_queue_seconds_bucket{instance="full",le="7"}', values: 0x80}
      - {series: 'redshard_request_queue_seconds_bucket{instance="full",le="+Inf"}', values: 0+9x80}
      - {series: 'redshard_inter_token_seconds_bucket{instance="slow",le="0.7"}', values: 0+8x80}
      - {series: 'redshard_inter_token_seconds_bucket{instance="slow",le="+Inf"}', values: 0+9x80}
      - {series: 'redshard_preemptions_total{instance="tight"}', values: 0+9x80}

      - {series: 'up{job="redshard",instance="well"}', values: 1x80}
      - {series: 'redshard_replica_ready{instance="well",replica="0"}', values: 1x60 0x20}
      - {series: 'redshard_engine_restarts_total{instance="well"}', values: 1x80}
      - {series: 'redshard_requests_running{instance="well"}', values: 2x80}
      - {series: 'redshard_step_seconds_count{instance="well",kind="prefill"}', values: 9x80}
      - {series: 'redshard_step_seconds_count{instance="well",kind="decode"}', values: 0+9x80}
      - {series: 'redshard_requests_total{instance="well",outcome="error"}', values: 0+1x80}
      - {series: 'redshard_requests_total{instance="well",outcome="stop"}', values: 0+99x80}
      - {series: 'redshard_requests_waiting{instance="well"}', values: 1x80}
      - {series: 'redshard_request_queue_seconds_bucket{instance="well",le="1"}', values: 0+9x80}
      - {series: 'redshard_request_queue_seconds_bucket{instance="well",le="+Inf"}', values: 0+9x80}
      - {series: 'redshard_inter_token_seconds_bucket{instance="well",le="0.1"}', values: 0+9x80}
      - {series: 'redshard_inter_token_seconds_bucket{instance="well",le="+Inf"}', values: 0+9x80}
      - {series: 'redshard_preemptions_total{instance="well"}', values: 0+1x80}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="RedshardDown",instance="down"}', value: 1}
          - {labels: '{alertname="RedshardReplicaDown",instance="halved"}', value: 1}
          - {labels: '{alertname="RedshardEngineRestarted",instance="restarted"}', value: 1}
          - {labels: '{alertname="RedshardStalled",instance="stalled"}', value: 1}
          - {labels: '{alertname="RedshardErrors",instance="failing"}', value: 1}
          - {labels: '{alertname="RedshardQueueing",instance="full"}', value: 1}
          - {labels: '{alertname="RedshardSlowDecode",instance="slow"}', value: 1}
          - {labels: '{alertname="RedshardPreempting",instance="tight"}', value: 1}
