"""The five public reports that this project starts from, each through `vllm serve`
and the `openai` client: on the reporter's kind of card, simulated, and on the CPU."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import partial_json_parser
import pytest
import regex
import torch
from transformers import AutoModelForCausalLM

from tests.support import multimodal, overflows
from tests.support.machines import SMALL, full, is_interpreted, on
from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import TOLERANCE, assert_greedy
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import PROBE, REPOSITORY, Server, startup_error

HALF = ("--dtype", "half")


def chat(server, messages, max_tokens, stream=False, **parameters):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return server.client.chat.completions.create(
        model=server.model,
        messages=messages,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"temperature": 0, "return_token_ids": True} | parameters,
    )


def run_example(name, server, *arguments):
    script = REPOSITORY / "examples" / name
    command = [sys.executable, script, "--url", f"{server.url}/v1", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class TestQwen2WithATiedHead:
    @pytest.fixture
    def model(self, checkpoints):
        edit = overflows.huge_scores
        return overflows.overflowing(checkpoints, "qwen2", edit, rope_theta=1e12)

    @on("nvidia")
    def test_scores_beyond_float16(self, model, card):
        narrow = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float16, attn_implementation="eager"
        )
        assert narrow(torch.tensor([random_prompt(12, seed=0)])).logits.isnan().any()
        with Server(model, *HALF, card=card) as server:
            choice = server.complete(random_prompt(12, seed=0), 4, logprobs=0)
        assert_greedy(model, choice, "float16")

    @on("nvidia")
    def test_a_head_that_was_never_loaded(self, model, tmp_path, card):
        untied = shutil.copytree(model, tmp_path / "untied")
        config = json.loads((untied / "config.json").read_text())
        config["tie_word_embeddings"] = False
        (untied / "config.json").write_text(json.dumps(config))
        assert "lacks lm_head.weight" in startup_error(untied, *HALF, card=card)


@pytest.mark.parametrize(
    ("card", "limit", "ending"),
    # At a token a second, a simulated card shows only that the regex is obeyed.
    [(None, 1024, "repetition"), pytest.param("t4", 20, "length", marks=full)],
)
def test_llama_3_under_a_regex_for_a_yaml_list(checkpoints, card, limit, ending):
    pattern = r'(- "[^"\n]*"\n)+'
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 256}
    settings = {"rope_parameters": rope, "max_position_embeddings": 2048}
    model = overflows.overflowing(checkpoints, "llama", **settings)
    quote, letter, eos = *byte_tokenizer().encode('"z'), 256
    ascii_only = dict.fromkeys(range(94, 188), -100) | dict.fromkeys(
        range(222, 256), -100
    )
    biases = [{}, {quote: 8, eos: -100}, {letter: 50}][
        : 1 if is_interpreted(card) else 3
    ]
    with Server(model, *HALF, card=card) as server:
        for bias in biases:
            choice = server.complete(
                "List some fruits:\n",
                limit,
                temperature=0.7,
                seed=1,
                stop=["\n\n"],
                logit_bias=ascii_only | bias,
                structured_outputs={"regex": pattern},
            )
            assert 0 < len(choice.token_ids) <= limit
            assert regex.fullmatch(pattern, choice.text, partial=True)
        assert server.healthy()
    assert choice.finish_reason == ending


class TestQwen35AwqOnARadeon:
    FLAGS = ("--quantization", "awq", "--enable-prefix-caching", "--max-num-seqs", 2)
    PAIRS = {
        "type": "array",
        "items": {
            "type": "array",
            "items": {"type": "string"},
            "minItems": 2,
            "maxItems": 2,
        },
    }
    FIELDS = {
        "note": {"type": "string", "maxLength": 200},
        "likes": PAIRS,
        "dislikes": PAIRS,
    }
    FIELDS |= {name: {"type": "boolean"} for name in ("calm", "sure", "new", "done")}
    FIELDS |= {"score": {"type": "integer"}}
    SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
    SAMPLING = {
        "temperature": 0.7,
        "top_p": 0.8,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "mood", "schema": SCHEMA},
        },
    }

    def stream(self, server, prompt, max_tokens, **parameters):
        chunks = list(
            chat(server, prompt, max_tokens, True, **self.SAMPLING, **parameters)
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason

    @on("radeon")
    def test_nan_part_way_through_a_string(self, checkpoints, tmp_path, card):
        skipped = ["visual", "in_proj_a", "in_proj_b"]
        model, _ = write_quantized(
            multimodal.qwen3_5(checkpoints),
            tmp_path,
            Scheme("awq"),
            dict.fromkeys(skipped),
            modules_to_not_convert=skipped,
        )
        # A random model needs help to reach the string soon, and to stay in it.
        letters = byte_tokenizer().encode("abcdefgh")
        bias = dict.fromkeys(letters, 20) | dict.fromkeys(range(188, 222), -100)

        def answers(guards, faults):
            flags = (*self.FLAGS, "--language-model-only", "--guards", guards, *PROBE)
            with Server(model, *flags, card=card) as server:
                for faulty in faults:
                    if faulty:
                        server.probe("corrupt_cache", skip=12)
                    yield self.stream(server, "Mood?", 22, seed=3, logit_bias=bias)[0]

        (unguarded,) = answers("off", [True])
        unfaulted, guarded = answers("on", [False, True])
        assert unfaulted.startswith('{"note":"')
        assert unguarded == unfaulted[:12] + "!" * 10
        assert guarded == unfaulted

    @full
    @pytest.mark.timeout(1500)
    def test_smollm2_gives_valid_json_or_says_that_it_was_cut_short(self, tmp_path):
        scheme = Scheme("awq", group_size=64)
        model, _ = write_quantized(plain_smollm2(tmp_path), tmp_path, scheme)
        prompt = "Describe, briefly and in JSON, the mood of someone who got a puppy."
        with Server(model, *self.FLAGS[:3]) as server, ThreadPoolExecutor(20) as pool:
            answers = list(
                pool.map(lambda n: self.stream(server, prompt, 300, seed=n), range(20))
            )
            assert "name" in run_example("structured_output.py", server)
        assert "stop" in {reason for _, reason in answers}
        for text, reason in answers:
            assert "!!!!" not in text
            if reason == "stop":
                jsonschema.validate(json.loads(text), self.SCHEMA)
            else:
                assert reason in ("length", "repetition")
                assert isinstance(partial_json_parser.loads(text), dict)


@on("ascend")
def test_a_long_prompt_under_tensor_parallel_with_a_reasoning_parser(checkpoints, card):
    def build():
        model = tiny_model(
            "qwen2", head_dim=128, vocab_size=328, max_position_embeddings=4096
        )
        overflows.gated_product(model)
        return model.half().float(), multimodal.chat_tokenizer("<think>", "</think>")

    flags = (*HALF, "-tp", 2, "--reasoning-parser", "deepseek_r1", *SMALL)
    prompt = " ".join(f"Step {n} follows step {n - 1}." for n in range(1, 140))
    assert len(prompt) > 3000
    with Server(checkpoints.save("reasoner", build), *flags, card=card) as server:
        reply = chat(server, prompt, 12, ignore_eos=True)
    choice = reply.choices[0]
    assert choice.message.reasoning
    choice.prompt_token_ids = reply.prompt_token_ids
    assert_greedy(server.model, choice, "float16")


@on()
def test_three_questions_about_one_image(checkpoints, tmp_path, card):
    path, model, processor = multimodal.llava(checkpoints, overflows.stream)
    image, url = multimodal.picture(0)
    pixels = processor.image_processor(image, return_tensors="pt").pixel_values
    blank = torch.zeros_like(pixels)
    flags = (*HALF, *SMALL, "--mm-encoder-attn-backend", "TORCH_SDPA")
    questions = [
        "What is this? " * (4 if is_interpreted(card) else 9),
        "Colour?",
        "Why?",
    ]
    messages, hits = [], []
    with Server(path, *flags, card=card) as server:
        for question in questions:
            content = [{"type": "text", "text": question}]
            if not messages:
                content.insert(0, {"type": "image_url", "image_url": {"url": url}})
            messages.append({"role": "user", "content": content})
            reply = chat(server, messages, 3, logprobs=True)
            choice = reply.choices[0]
            messages.append({"role": "assistant", "content": choice.message.content})
            hits.append(server.metric("vllm:prefix_cache_hits_total"))

            tokens = torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])
            served = torch.tensor([item.logprob for item in choice.logprobs.content])
            gaps = []
            for shown in (pixels, blank):
                logprobs = model(tokens, shown).logits[0, -3:].detach().log_softmax(-1)
                gaps.append((logprobs[range(3), choice.token_ids] - served).abs().max())
                gaps[-1] = max(gaps[-1], (logprobs.amax(-1) - served).abs().max())
            assert gaps[0] < TOLERANCE["float16"] / 4 < gaps[1]  # the image matters
        assert "Headroom rescales" in server.log
        if card is None:
            image.save(file := tmp_path / "picture.png")
            assert run_example("image_conversation.py", server, file).count("> ") >= 3
    assert hits[0] == 0 < hits[1] < hits[2]
