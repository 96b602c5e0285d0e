# Alerts for a Standfast job. `promtool test rules tests.yml` tries them.
groups:
  - name: standfast
    rules:
      - alert: StandfastStalled
        expr: max by (pipeline) (standfast_healthy) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: No node of {{ $labels.pipeline }} is healthy. /healthz says why.
      - alert: StandfastRequestsFail
        # A bad request and a reused request key are the caller's doing.
        expr: |
          sum by (pipeline, operator) (rate(standfast_requests_total{outcome!~"ok|request|conflict"}[5m]))
            / sum by (pipeline, operator) (rate(standfast_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations:
          summary: Over 1% of the requests to {{ $labels.operator }} get no answer.
      - alert: StandfastRequestsSlow
        expr: |
          histogram_quantile(0.99, sum by (pipeline, operator, le) (rate(standfast_request_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: Over 1% of the requests to {{ $labels.operator }} take more than a second.
      - alert: StandfastStandbyLost
        # Some modes have no standby, so it counts only for a task that has had one.
        expr: |
          max by (pipeline, operator, task) (standfast_task_standbys) == 0
            and max by (pipeline, operator, task) (max_over_time(standfast_task_standbys[1d])) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A task of {{ $labels.operator }} has no standby.
