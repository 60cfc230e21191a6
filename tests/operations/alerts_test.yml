rule_files: [../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'vllm:guard_failed_requests_total{model_name="m", engine="0", cause="nan"}'
        values: 0 0 1 1
    alert_rule_test:
      - alertname: VllmGuardFailsRequests
        eval_time: 3m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: critical}
            exp_annotations:
              summary: Recovery could not cure requests to m. The log names the layer.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_failed_requests_total{model_name="m", engine="0", cause="parameters"}'
        values: 0+5x3
    alert_rule_test:
      - alertname: VllmGuardFailsRequests
        eval_time: 3m
  - interval: 1m
    input_series:
      - series: 'vllm:guard_recomputations_total{model_name="m", engine="0"}'
        values: 0+1x40
    alert_rule_test:
      - alertname: VllmGuardKeepsRecovering
        eval_time: 30m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: warning}
            exp_annotations:
              summary: Requests keep being recomputed. Run `vllm-platform selftest` on this device.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_recomputations_total{model_name="m", engine="0"}'
        values: 0 30x40
    alert_rule_test:
      - alertname: VllmGuardKeepsRecovering
        eval_time: 17m
  - interval: 1m
    input_series:
      - series: 'vllm:guard_headroom_rescales_total{model_name="m", engine="0", cause="request"}'
        values: 0 0 2 2
      - series: 'vllm:guard_headroom_rescales_total{model_name="m", engine="0", cause="calibration"}'
        values: 0 4 4 4
    alert_rule_test:
      - alertname: VllmGuardWidenedHeadroom
        eval_time: 3m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: info, cause: request}
            exp_annotations:
              summary: A prompt overflowed. If that was cured, start other replicas with the last logged --headroom-factors.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_flagged_tokens_total{model_name="m", engine="0", cause="nan"}'
        values: 0+8x5
      - series: 'vllm:guard_recomputations_total{model_name="m", engine="0"}'
        values: 0x5
    alert_rule_test:
      - alertname: VllmGuardOnlyObservedGarbage
        eval_time: 4m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: critical}
            exp_annotations:
              summary: Clients got tokens from bad logits. Replace --guards observe with --guards on.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_flagged_tokens_total{model_name="m", engine="0", cause="nan"}'
        values: 0+8x5
      - series: 'vllm:guard_recomputations_total{model_name="m", engine="0"}'
        values: 0+8x5
    alert_rule_test:
      - alertname: VllmGuardOnlyObservedGarbage
        eval_time: 4m
  - interval: 1m
    input_series:
      - series: 'vllm:guard_preflight_findings_total{model_name="m", engine="0"}'
        values: 0 1
    alert_rule_test:
      - alertname: VllmGuardFoundBadWeights
        eval_time: 1m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: critical}
            exp_annotations:
              summary: The weights of m are damaged. The log names the tensor.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_model_reads_badly{model_name="m", engine="0"}'
        values: 0 1
    alert_rule_test:
      - alertname: VllmGuardModelReadsBadly
        eval_time: 1m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: warning}
            exp_annotations:
              summary: The model m cannot read English or copy. Check its files against their source.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_runaway_requests_total{model_name="m", engine="0", cause="whitespace"}'
        values: 0+2x10
    alert_rule_test:
      - alertname: VllmGuardEndsRunaways
        eval_time: 10m
        exp_alerts:
          - exp_labels: {model_name: m, engine: "0", severity: warning}
            exp_annotations:
              summary: Grammars keep trapping m. Clients can send disable_any_whitespace.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_enabled{model_name="m", guard="sentinel", mode="off", version="1"}'
        values: 0x10
      - series: 'vllm:guard_enabled{model_name="m", guard="runaway", mode="on", version="1"}'
        values: 0 1x9
    alert_rule_test:
      - alertname: VllmGuardIsOff
        eval_time: 6m
        exp_alerts:
          - exp_labels: {model_name: m, guard: sentinel, severity: warning}
            exp_annotations:
              summary: The sentinel guard of m is off. The log says why.
  - interval: 1m
    input_series:
      - series: 'vllm:guard_audit_disagreements_total{model_name="m"}'
        values: 0 1
    alert_rule_test:
      - alertname: VllmGuardFoundWrongOutput
        eval_time: 1m
        exp_alerts:
          - exp_labels: {model_name: m, severity: critical}
            exp_annotations:
              summary: The output of m was finite and wrong. The log has the audit's finding.
