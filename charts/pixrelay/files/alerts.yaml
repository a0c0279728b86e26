# A rule file for Prometheus. The chart's PrometheusRule narrows each selector to its release.
groups:
  - name: pixrelay
    rules:
      - alert: PixrelayErrors
        expr: |
          sum by (namespace, job) (rate(pixrelay_requests_total{job=~".+", status=~"5.."}[5m]))
            / sum by (namespace, job) (rate(pixrelay_requests_total{job=~".+"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the requests to {{ $labels.job }} fail"}
      - alert: PixrelayRefusals
        expr: |
          sum by (namespace, job) (rate(pixrelay_requests_total{job=~".+", status="429"}[5m]))
            / sum by (namespace, job) (rate(pixrelay_requests_total{job=~".+"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} has no room for over 5% of its requests"}
      - alert: PixrelaySlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, le) (rate(pixrelay_request_seconds_bucket{job=~".+"}[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of the answers of {{ $labels.job }} take over 2.5 s"}
      - alert: PixrelayModelFault
        expr: max by (namespace, job, model) (pixrelay_repository_faults{job=~".+"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.job }} can't load a version or config of {{ $labels.model }}"}
      - alert: PixrelayNoPredictor
        # A predictor reports 0 too. Its job's name or its queue tells it apart.
        expr: |
          pixrelay_predictors_ready{job=~".+", job!~".*-predictor"} == 0
            unless ignoring (model) pixrelay_queue_rows
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.pod }} has no ready predictor"}
