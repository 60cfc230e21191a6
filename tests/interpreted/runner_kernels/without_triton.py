"""Register for real, with no Triton, and sample with every feature at once."""

from types import SimpleNamespace

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401
from vllm import SamplingParams
from vllm.triton_utils import HAS_TRITON
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from platform_plugins.engine.torch_runner import register_runner_kernels

CPU = torch.device("cpu")
VOCAB_SIZE = 100


def main():
    assert not HAS_TRITON
    register_runner_kernels()
    registered = input_batch.post_update
    register_runner_kernels()
    assert input_batch.post_update is registered

    speculation = SimpleNamespace(
        draft_temperature_scale=None,
        num_speculative_tokens=2,
        prompt_lookup_min=1,
        prompt_lookup_max=2,
        enable_adaptive_verification=False,
        rejection_sample_method="standard",
        fly_entropy_threshold=0.3,
        fly_entropy_top_k=3,
    )
    config = SimpleNamespace(
        speculative_config=speculation,
        scheduler_config=SimpleNamespace(max_num_seqs=1),
        model_config=SimpleNamespace(max_model_len=16),
        reasoning_config=SimpleNamespace(
            reasoning_start_token_ids=[90],
            reasoning_end_token_ids=[91],
            natural_reasoning_end_token_ids=[91],
        ),
    )
    params = SamplingParams(
        temperature=0.7,
        top_k=5,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.1,
        allowed_token_ids=[6, 7, 8],
        logit_bias={7: 100.0},
        min_tokens=2,
        stop_token_ids=[8],
        logprob_token_ids=[1, 2],
        thinking_token_budget=4,
        _bad_words_token_ids=[[6]],
    )
    states = RequestState(1, 16, 8, 2, VOCAB_SIZE, CPU)
    sampler = Sampler(
        config,
        1,
        VOCAB_SIZE,
        CPU,
        states,
        enable_trace_replay=True,
        return_sampling_mask=True,
    )
    sampler.compute_nans = True
    states.add_request("a", 1, [7], 0, 8)
    sampler.add_request(0, params)
    states.apply_staged_writes()
    sampler.apply_staged_writes()
    NgramGPUSpeculator(config, CPU, states)

    batch = input_batch.InputBatch.make_dummy(1, 1, input_batch.InputBuffers(1, 8, CPU))
    for sample in (sampler, RejectionSampler(sampler, speculation, CPU)):
        output = sample(torch.randn(1, VOCAB_SIZE), batch)
        assert output.sampled_token_ids[0, 0] == 7
        assert output.num_sampled.tolist() == [1]
        assert output.logprobs_tensors.logprob_token_ids.tolist() == [[7, 1, 2]]


if __name__ == "__main__":
    main()
