# kubectl apply -f kubernetes/vllm.yaml
# The last two objects need the Prometheus Operator.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # The Service would set VLLM_PORT to an address, which vLLM reads as its own setting.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm-platform-plugins:local-cuda
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            # "observe" only logs and counts what the guards would do.
            - {name: VLLM_PLATFORM_GUARDS, value: "on"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}  # or amd.com/gpu, or huawei.com/Ascend910
          startupProbe:  # 20 minutes
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:  # 5 minutes, in which an engine that was wrong may come back
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Not through the Service, which drops a replica just when its counters matter.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  podMetricsEndpoints:
    - {port: http}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vllm-platform-plugins
spec:  # monitoring/alerts.yml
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
