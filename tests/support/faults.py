"""What a faulty device does to a worker, for `Probe`."""

import random
import time
from collections import Counter
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu.sample import prompt_logprob


class Faults:
    def probe_fill_cache_with_nan(self):
        for cache in self.model_runner.kv_caches:
            cache.fill_(torch.nan)

    def probe_corrupt_cache(self, skip=0):
        """Once, after that many steps, the cached keys and values turn to NaN. Unlike
        a hook in a layer, this reaches a step that replays a graph."""
        runner, steps = self.model_runner, iter(range(-skip, 10**9))
        prepare_attn = runner.prepare_attn

        def corrupt(batch):
            if next(steps) == 0:
                for cache in self._paged_caches():
                    cache[cache != 0] = torch.nan
            return prepare_attn(batch)

        self._patch(runner, "prepare_attn", corrupt)

    def probe_fill_states_with_nan(self):
        for state in self._states():
            state.fill_(torch.nan)

    def probe_count_poisoned_states(self):
        return sum(int(s.flatten(1).isnan().any(dim=1).sum()) for s in self._states())

    def probe_state_dtype(self):
        return str(self._states()[-1].dtype)

    def probe_read_past_the_end(self):
        """Attention gives the rest of a request's last block, and block 0, a weight of
        zero instead of masking them."""
        for layer in self._attention_layers():

            def leak(*args, attend=layer.impl.forward, output, **kwargs):
                attend(*args, output=output, **kwargs)
                cache, step = args[4:6]
                for i, length in enumerate(step.seq_lens):
                    last = step.block_table[i, (length - 1) // cache.shape[2]]
                    rows = slice(*step.query_start_loc[i : i + 2])
                    output[rows] += (0 * cache[[0, int(last)]]).sum()

            self._patch(layer.impl, "forward", leak)

    def probe_jitter_attention(self):
        """It rounds differently each time."""
        for layer in self._attention_layers():

            def jitter(*args, attend=layer.impl.forward, output, **kwargs):
                attend(*args, output=output, **kwargs)
                output *= 1 + 1e-6 * torch.randn_like(output)

            self._patch(layer.impl, "forward", jitter)

    def probe_use_textbook_tanh(self):
        def tanh_(x):
            return x.copy_(((2 * x).exp() - 1) / ((2 * x).exp() + 1))

        self._patch(torch.Tensor, "tanh_", tanh_)

    def probe_corrupt_layer(self, name, skip=0, times=1, value="nan"):
        layer = self.model_runner.model.get_submodule(name)
        calls = iter(range(-skip, 10**9))

        def corrupt(*args, **kwargs):
            output = type(layer).forward(layer, *args, **kwargs)  # headroom changes it
            is_served = get_forward_context().attn_metadata is not None
            if is_served and 0 <= next(calls) < times:
                values = output[0] if isinstance(output, tuple) else output
                values[..., -1, 3] = float(value)
            return output

        self._patch(layer, "forward", corrupt)

    def probe_corrupt_weight(self, name, steps=1):
        """Unlike a hook in a layer, this reaches compiled code and graphs."""
        runner, counter = self.model_runner, iter(range(10**9))
        cell = runner.model.get_parameter(name).data.view(-1)[:1]
        prepare_attn, original = runner.prepare_attn, cell.clone()

        def corrupt(batch):
            if (step := next(counter)) <= steps:
                cell.copy_(original * torch.nan if step < steps else original)
            return prepare_attn(batch)

        self._patch(runner, "prepare_attn", corrupt)

    def probe_lose_weights(self, only=""):
        """As after a wake from level-2 sleep with no reload."""
        for name, weight in self.model_runner.model.named_parameters():
            if only in name:
                self._undo.append(partial(weight.data.copy_, weight.data.clone()))
                weight.data.zero_()

    def probe_lose_buffers(self):
        for name, buffer in self.model_runner.model.named_buffers():
            if "cos_sin" in name:
                buffer.zero_()

    def probe_strike_at_random(self, seed, count, rate, most_for_one=None):
        """Before some steps, spoils one value: in a running request's cache, or in
        what one of the layers is about to give."""
        runner, chance = self.model_runner, random.Random(seed)
        prepare_attn, armed, struck = runner.prepare_attn, [], Counter()
        self._strikes = {"cache": 0, "activation": 0}

        def strike(batch):
            tables, slots = prepare_attn(batch)
            if sum(self._strikes.values()) >= count or chance.random() > rate:
                return tables, slots
            request = chance.randrange(batch.num_reqs)
            if struck[name := batch.req_ids[request]] == most_for_one:
                return tables, slots
            struck[name] += 1
            value = chance.choice([torch.nan, torch.inf, -torch.inf])
            known = int(batch.positions[batch.query_start_loc_np[request]])
            kind = chance.choice(["cache", "activation"]) if known else "activation"
            self._strikes[kind] += 1
            if kind == "cache":
                cache, position = (
                    chance.choice(runner.kv_caches),
                    chance.randrange(known),
                )
                block, slot = divmod(position, cache.shape[2])
                cache[tables[0][request, block], 0, slot, -1] = value
            else:
                row = int(batch.query_start_loc_np[request + 1]) - 1
                armed[:] = [chance.choice(layers), row, chance.randrange(64), value]
            return tables, slots

        def spoil(layer, _inputs, output):
            if armed and armed[0] is layer:
                _, row, channel, value = armed
                (output[0] if isinstance(output, tuple) else output)[row, channel] = (
                    value
                )
                armed.clear()

        layers = [m for n, m in runner.model.named_modules() if n.endswith("_proj")]
        self._undo += [layer.register_forward_hook(spoil).remove for layer in layers]
        self._patch(runner, "prepare_attn", strike)

    def probe_stall_grammars(self, seconds):
        """EBNF takes xgrammar this long. A lone worker is in the engine's process."""
        from xgrammar import GrammarCompiler

        stock = GrammarCompiler.compile_grammar

        def stall(*args):
            time.sleep(seconds)
            return stock(*args)

        self._patch(GrammarCompiler, "compile_grammar", stall)

    def probe_follow_scripts(self, scripts):
        """The model wants these tokens, for requests whose ids hold these names."""
        runner, state = self.model_runner, self.model_runner.model_state
        sample, compute, batches = runner.sample, state.compute_sample_logits, []

        def remember_batch(hidden_states, batch, grammar_output):
            batches[:] = [batch]
            return sample(hidden_states, batch, grammar_output)

        def dictate(hidden_states):
            logits, (batch,) = compute(hidden_states), batches
            positions = batch.positions[batch.logits_indices].tolist()
            for row, request in enumerate(batch.req_ids):
                script = scripts.get(request.split("-")[1], ())
                first = runner.req_states.prompt_len.np[batch.idx_mapping_np[row]] - 1
                if 0 <= positions[row] - first < len(script):
                    logits[row, script[positions[row] - first]] += 100
            return logits

        def score(
            logits, count, tokens, stock=prompt_logprob.compute_topk_scores, **kw
        ):
            """It wants them just as much when it reads them again."""
            wanted = 100 * torch.nn.functional.one_hot(tokens, logits.shape[1])
            return stock(logits + wanted, count, tokens, **kw)

        self._patch(runner, "sample", remember_batch)
        self._patch(state, "compute_sample_logits", dictate)
        self._patch(prompt_logprob, "compute_topk_scores", score)

    def probe_favour_token(self, token):
        model = self.model_runner.model
        compute = model.compute_logits

        def favour(hidden_states):
            logits = compute(hidden_states)
            logits[:, token] += 100
            return logits

        self._patch(model, "compute_logits", favour)

    def probe_count_strikes(self):
        return self._strikes

    def probe_repair(self):
        while self._undo:
            self._undo.pop()()

    _undo = []

    def _patch(self, owner, name, value):
        patch = mock.patch.object(owner, name, value)
        patch.start()
        self._undo.append(patch.stop)

    def _paged_caches(self):
        """A GPU's first blocks: an extensible cache has no memory behind its last."""
        caches = [x.kv_cache for x in self._attention_layers() if hasattr(x, "impl")]
        return [c[:128] if c.device.type != "npu" else c for c in tree_leaves(caches)]

    def _states(self):
        layers = [x for x in self._attention_layers() if hasattr(x, "mamba_type")]
        return [state for layer in layers for state in layer.kv_cache[:2]]

    def _attention_layers(self):
        return self.vllm_config.compilation_config.static_forward_context.values()
