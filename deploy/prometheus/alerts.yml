groups:
  - name: redshard
    rules:
      - alert: RedshardDown
        expr: up{job=~".*redshard.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. It has stopped, or is still loading."

      - alert: RedshardReplicaDown
        expr: redshard_replica_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} is down. The log says why."

      - alert: RedshardEngineRestarted
        expr: increase(redshard_engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} failed and was restarted. The log says why."

      - alert: RedshardStalled
        expr: >
          redshard_requests_running > 0
          and sum without (kind) (rate(redshard_step_seconds_count[1m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests but finishes no step."

      - alert: RedshardErrors
        expr: >
          sum without (outcome) (rate(redshard_requests_total{outcome="error"}[5m]))
          / sum without (outcome) (rate(redshard_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests fail on {{ $labels.instance }}."

      - alert: RedshardQueueing
        expr: >
          redshard_requests_waiting > 0
          and histogram_quantile(0.5, rate(redshard_request_queue_seconds_bucket[5m])) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most requests queue for over 5 s on {{ $labels.instance }}. Add a replica."

      - alert: RedshardSlowDecode
        expr: histogram_quantile(0.95, rate(redshard_inter_token_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One token in twenty takes over 0.5 s on {{ $labels.instance }}."

      - alert: RedshardPreempting
        expr: rate(redshard_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.instance }} is too small for its load. Lower --max-num-seqs."
