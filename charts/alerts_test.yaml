# For `promtool test rules`. Each alert fires for the job that is ill, and not for the one beside it.
rule_files: [pixrelay/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pixrelay_requests_total{job="ill", status="200"}', values: 0+100x20}
      - {series: 'pixrelay_requests_total{job="ill", status="503"}', values: 0+2x20}
      - {series: 'pixrelay_requests_total{job="ill", status="429"}', values: 0+10x20}
      - {series: 'pixrelay_requests_total{job="well", status="200"}', values: 0+1000x20}
      - {series: 'pixrelay_requests_total{job="well", status="400"}', values: 0+500x20}
      - {series: 'pixrelay_requests_total{job="well", status="500"}', values: 0+2x20}
      - {series: 'pixrelay_requests_total{job="well", status="429"}', values: 0+10x20}
      - {series: 'pixrelay_request_seconds_bucket{job="ill", le="2.5"}', values: 0+90x20}
      - {series: 'pixrelay_request_seconds_bucket{job="well", le="2.5"}', values: 0+100x20}
      - {series: 'pixrelay_request_seconds_bucket{job="ill", le="5"}', values: 0+100x20}
      - {series: 'pixrelay_request_seconds_bucket{job="well", le="5"}', values: 0+100x20}
      - {series: 'pixrelay_request_seconds_bucket{job="ill", le="+Inf"}', values: 0+100x20}
      - {series: 'pixrelay_request_seconds_bucket{job="well", le="+Inf"}', values: 0+100x20}
      - {series: 'pixrelay_predictors_ready{job="ill", pod="a"}', values: 0+0x20}
      - {series: 'pixrelay_predictors_ready{job="well", pod="b"}', values: 1+0x20}
      - {series: 'pixrelay_predictors_ready{job="well-predictor", pod="c"}', values: 0+0x20}
      - {series: 'pixrelay_predictors_ready{job="well", pod="d"}', values: 0+0x20}
      - {series: 'pixrelay_queue_rows{job="well", pod="d", model="one"}', values: 0+0x20}
      - {series: 'pixrelay_queue_rows{job="well", pod="d", model="two"}', values: 0+0x20}
      - {series: 'pixrelay_repository_faults{job="ill", model="one"}', values: 1+0x20}
      - {series: 'pixrelay_repository_faults{job="well", model="one"}', values: 1 1 0+0x18}
    alert_rule_test:
      - eval_time: 15m
        alertname: PixrelayModelFault
        exp_alerts:
          - exp_labels: {job: ill, model: one, severity: warning}
            exp_annotations: {summary: ill can't load a version or config of one}
      - {eval_time: 1m, alertname: PixrelayNoPredictor, exp_alerts: []}
      - eval_time: 15m
        alertname: PixrelayErrors
        exp_alerts:
          - exp_labels: {job: ill, severity: critical}
            exp_annotations: {summary: Over 1% of the requests to ill fail}
      - eval_time: 15m
        alertname: PixrelayRefusals
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations: {summary: ill has no room for over 5% of its requests}
      - eval_time: 15m
        alertname: PixrelaySlow
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations: {summary: Over 1% of the answers of ill take over 2.5 s}
      - eval_time: 15m
        alertname: PixrelayNoPredictor
        exp_alerts:
          - exp_labels: {job: ill, pod: a, severity: critical}
            exp_annotations: {summary: a has no ready predictor}
