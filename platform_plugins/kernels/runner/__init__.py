"""PyTorch versions of the Triton kernels of vLLM's GPU model runner.

A function that has the name of a vLLM launcher takes the same arguments. One that
stands in for a bare kernel ignores its strides. Shapes use:

- `max_num_reqs`: request state, which `idx_mapping` (`[num_reqs]`) indexes;
- `num_tokens`: the step's tokens, which `query_start_loc` splits by request;
- `num_logits`: its logits rows, which `cu_num_logits` splits by request.
  `expanded_idx_mapping` gives a row's request state and `expanded_local_pos` its
  place among that request's rows, which is 0 except under speculation.

Every request in a batch has at least one token. Nothing here reads a device tensor
from the host, except behind `host.on_host`.
"""
