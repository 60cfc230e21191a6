"""For each symptom, the likely cause and what to try."""

FLAT = "Its logits are all equal."
FLAT_EMBEDDINGS = "It gives every text the same embedding."

NOT_FINITE = (
    "The usual cause is an overflow of float16. Serve with vllm-platform-plugins "
    "installed, or with --dtype bfloat16. `vllm-platform doctor MODEL` names the layer."
)
WEIGHTS = (
    "The likely cause is weights that are damaged, untrained or misread, such as zero "
    "points that are off by one, or Q and K in the wrong order. Check the files "
    "against their source, or try another quantization of the model."
)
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
    "batched": (
        "The likely cause is a kernel or a graph that mixes up requests. Try "
        "--enforce-eager, or another --attention-backend."
    ),
}


def of(failure: Exception) -> str:
    """An error from a server with the guards has its own advice."""
    if str(failure) in (FLAT, FLAT_EMBEDDINGS):
        return (
            "The likely cause is damaged or lost weights. Check the files against "
            "their source, or reload the weights after a level-2 sleep."
        )
    return NOT_FINITE if str(failure).endswith("not finite.") else ""
