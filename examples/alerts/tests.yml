rule_files: [rules.yml]
tests:
  - name: one unhealthy node is no alert, and all are
    interval: 1m
    input_series:
      - { series: 'standfast_healthy{pipeline="shop",instance="a"}', values: 0x20 }
      - { series: 'standfast_healthy{pipeline="shop",instance="b"}', values: 1x9 0x10 }
    alert_rule_test:
      - { eval_time: 8m, alertname: StandfastStalled, exp_alerts: [] }
      - eval_time: 15m
        alertname: StandfastStalled
        exp_alerts:
          - exp_labels: { pipeline: shop, severity: page }
            exp_annotations: { summary: No node of shop is healthy. /healthz says why. }
  - name: timeouts count as failures, and bad requests do not
    interval: 1m
    input_series:
      - { series: 'standfast_requests_total{pipeline="shop",operator="orders",outcome="ok"}', values: 0+100x20 }
      - { series: 'standfast_requests_total{pipeline="shop",operator="orders",outcome="timeout"}', values: 0+5x20 }
      - { series: 'standfast_requests_total{pipeline="shop",operator="events",outcome="request"}', values: 0+50x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: StandfastRequestsFail
        exp_alerts:
          - exp_labels: { pipeline: shop, operator: orders, severity: page }
            exp_annotations: { summary: Over 1% of the requests to orders get no answer. }
  - name: a slow tail
    interval: 1m
    input_series:
      - { series: 'standfast_request_duration_seconds_bucket{pipeline="shop",operator="orders",le="1"}', values: 0+90x20 }
      - { series: 'standfast_request_duration_seconds_bucket{pipeline="shop",operator="orders",le="2.5"}', values: 0+100x20 }
      - { series: 'standfast_request_duration_seconds_bucket{pipeline="shop",operator="orders",le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: StandfastRequestsSlow
        exp_alerts:
          - exp_labels: { pipeline: shop, operator: orders, severity: ticket }
            exp_annotations: { summary: Over 1% of the requests to orders take more than a second. }
  - name: only a standby that there was is missed
    interval: 1m
    input_series:
      - { series: 'standfast_task_standbys{pipeline="shop",operator="orders",task="0"}', values: 1x4 0x15 }
      - { series: 'standfast_task_standbys{pipeline="shop",operator="events",task="0"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: StandfastStandbyLost
        exp_alerts:
          - exp_labels: { pipeline: shop, operator: orders, task: "0", severity: ticket }
            exp_annotations: { summary: A task of orders has no standby. }
