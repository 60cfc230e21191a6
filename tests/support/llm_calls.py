"""Each method of the `LLM` class, recovered and failed, in a process of its own."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.exceptions import GenerationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from tests.guards.test_apis import LAYER, MESSAGES, SCHEMA, TEMPLATE
from tests.guards.test_neighbours import edited_adapter, with_nan
from tests.support.models import byte_tokenizer

SHORT = SamplingParams(temperature=0, max_tokens=3)


def main(model, runner):
    options = {"enable_lora": True}
    if runner != "generate":
        options = {"runner": "pooling", "convert": runner}
    if runner == "classify":
        labels = {"classifier_from_token": ["a"], "method": "no_post_processing"}
        options["hf_overrides"] = labels
    llm = LLM(model, worker_extension_cls="tests.support.probe.Probe", **options)

    def probe(method, **arguments):
        llm.collective_rpc("probe", args=(method, json.dumps(arguments)))

    def answer(outputs):
        output = outputs[0].outputs[0]
        if output.finish_reason == "error":
            raise GenerationError(output.stop_reason)
        return output.token_ids

    def chat(params):
        return llm.chat(MESSAGES["messages"], params, chat_template=TEMPLATE)

    calls = {
        "generate": [
            lambda: answer(llm.generate("Go.", SHORT)),
            lambda: answer(chat(SHORT)),
            lambda: (
                llm.beam_search([{"prompt": "Go."}], BeamSearchParams(2, 3))[0]
                .sequences[0]
                .tokens
            ),
        ],
        "embed": [
            lambda: llm.embed(["Go.", "Stop."])[0].outputs.embedding,
            lambda: llm.encode("Go.", pooling_task="embed")[0].outputs.data,
            lambda: llm.score("Go.", "Stop.")[0].outputs.score,
        ],
        "classify": [
            lambda: llm.classify("Go.")[0].outputs.probs,
            lambda: llm.score("Go.", "Stop.")[0].outputs.score,
        ],
    }
    for call in calls[runner]:
        healthy = call()
        probe("corrupt_layer", name=LAYER)
        torch.testing.assert_close(call(), healthy, atol=1e-2, rtol=0)
        probe("corrupt_layer", name=LAYER, times=999)
        with pytest.raises(GenerationError, match=LAYER):
            call()
        probe("repair")
        torch.testing.assert_close(call(), healthy, atol=1e-2, rtol=0)
    if runner != "generate":
        return

    with tempfile.TemporaryDirectory() as folder:
        adapter = LoRARequest(
            "sql", 1, str(edited_adapter(model, Path(folder), with_nan))
        )
        with pytest.raises(Exception, match="refuses the adapter 'sql'"):
            llm.generate("Go.", SHORT, lora_request=adapter)
    endless = SamplingParams(
        max_tokens=400,
        logit_bias={byte_tokenizer().encode(" ")[0]: 100},
        structured_outputs=StructuredOutputsParams(json=SCHEMA),
    )
    for outputs in (llm.generate("Go.", endless), chat(endless)):
        assert outputs[0].outputs[0].finish_reason == "repetition"


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    main(*sys.argv[1:])
