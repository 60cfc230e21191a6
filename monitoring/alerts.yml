groups:
  - name: vllm-platform-plugins
    rules:
      - alert: VllmGuardFailsRequests
        # With cause="parameters" the client was at fault, and got a 400.
        # Wrong output has its own alert.
        expr: >-
          sum without (cause)
          (increase(vllm:guard_failed_requests_total{cause!~"parameters|wrong_output|engine"}[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Recovery could not cure requests to {{ $labels.model_name }}. The log names the layer.

      - alert: VllmGuardIsOff
        expr: max without (mode, version) (vllm:guard_enabled) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.guard }} guard of {{ $labels.model_name }} is off. The log says why.

      - alert: VllmGuardKeepsRecovering
        expr: increase(vllm:guard_recomputations_total[10m]) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Requests keep being recomputed. Run `vllm-platform selftest` on this device.

      - alert: VllmGuardWidenedHeadroom
        expr: increase(vllm:guard_headroom_rescales_total{cause="request"}[1h]) > 0
        labels:
          severity: info
        annotations:
          summary: A prompt overflowed. If that was cured, start other replicas with the last logged --headroom-factors.

      - alert: VllmGuardOnlyObservedGarbage
        # Enforcing, a flag from the model leads to a recomputation or a failure.
        expr: >-
          sum without (cause)
          (increase(vllm:guard_flagged_tokens_total{cause!="parameters"}[10m])) > 0
          unless increase(vllm:guard_recomputations_total[10m]) > 0
          unless sum without (cause) (increase(vllm:guard_failed_requests_total[10m])) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Clients got tokens from bad logits. Replace --guards observe with --guards on.

      - alert: VllmGuardFoundBadWeights
        expr: vllm:guard_preflight_findings_total > 0
        labels:
          severity: critical
        annotations:
          summary: The weights of {{ $labels.model_name }} are damaged. The log names the tensor.

      - alert: VllmGuardFoundWrongOutput
        expr: increase(vllm:guard_audit_disagreements_total[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: The output of {{ $labels.model_name }} was finite and wrong. The log has the audit's finding.

      - alert: VllmGuardModelReadsBadly
        expr: vllm:guard_model_reads_badly > 0
        labels:
          severity: warning
        annotations:
          summary: The model {{ $labels.model_name }} cannot read English or copy. Check its files against their source.

      - alert: VllmGuardEndsRunaways
        expr: sum without (cause) (increase(vllm:guard_runaway_requests_total[30m])) > 10
        labels:
          severity: warning
        annotations:
          summary: Grammars keep trapping {{ $labels.model_name }}. Clients can send disable_any_whitespace.
