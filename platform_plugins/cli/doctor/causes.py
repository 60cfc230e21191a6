"""For each symptom, the likely cause and what to try."""

FLAT = "Its logits are all equal."
FLAT_POOLING = "It gives every text the same result."
FLAT_LOGPROB = -5
"""A likeliest token that is always less likely than this was not chosen at all."""

NOT_FINITE = (
    "The usual cause is an overflow of float16. Serve with vllm-platform-plugins "
    "installed, or with --dtype bfloat16. `vllm-platform doctor MODEL` names the layer."
)
WEIGHTS = (
    "The likely cause is weights that are damaged, untrained or misread, such as zero "
    "points that are off by one, or Q and K in the wrong order. Check the files "
    "against their source, or try another quantization of the model."
)
CHECKPOINT = (
    "Every layer agrees with Transformers', so the checkpoint is like that: untrained, "
    "damaged or badly quantized. Check the files against their source."
)
KERNEL = (
    "That kernel, or the loading of its weights, is at fault. Try another "
    "--gemm-kernel, --attention-backend or --dtype, and `vllm-platform selftest`."
)
MODEL_CODE = (
    "vLLM's code for this model is at fault, or its reading of config.json. Try "
    "--model-impl transformers."
)
RANKING = "The likely cause is a missing score template. Try --chat-template."
COARSE = (
    "Its dtype is too coarse for this model. Serve with --dtype float16 or float32."
)
OLD_ENGINE = "vLLM before 0.11 can die of scoring a prompt that it has cached."
LENGTH = (
    "Unless the model's own window is that short, check its RoPE scaling and sliding "
    "window, or try another --attention-backend."
)
ENDLESS = (
    "The likely cause is a wrong chat template or end-of-sequence token. Check "
    "generation_config.json, or pass --chat-template."
)
DISAGREEMENTS = {
    "decoding": (
        "The likely cause is a graph, an attention kernel or the KV cache. Try "
        "--enforce-eager, another --attention-backend, or --kv-cache-dtype auto."
    ),
    "not_greedy": (
        "The likely cause is drafts that are wrongly accepted. Remove "
        "--speculative-config, and any --logits-processors."
    ),
    "cached": ("The likely cause is the prefix cache. Try --no-enable-prefix-caching."),
    "twins": (
        "The likely cause is requests that share blocks which are not yet written. Try "
        "--no-enable-prefix-caching, or --no-async-scheduling."
    ),
    "batched": (
        "The likely cause is a kernel or a graph that mixes up requests. Try "
        "--enforce-eager, or another --attention-backend."
    ),
}


def of(failure: Exception) -> str:
    """An error from a server with the guards has its own advice."""
    if str(failure) in (FLAT, FLAT_POOLING):
        return (
            "The likely cause is damaged or lost weights. Check the files against "
            "their source, or reload the weights after a level-2 sleep."
        )
    return NOT_FINITE if str(failure).endswith("not finite.") else ""
