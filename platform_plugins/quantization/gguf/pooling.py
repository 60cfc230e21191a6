"""An embedding model's pooling, as the files of a sentence-transformers folder."""

from typing import Any

from gguf import Keys, PoolingType

from platform_plugins.quantization.gguf.metadata import Metadata

_MODES = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "lasttoken",
}


def pooling_mode(metadata: Metadata) -> str | None:
    kind = metadata.integer(Keys.LLM.POOLING_TYPE, int(PoolingType.NONE), low=0)
    if kind and kind not in _MODES:
        wanted = "1 (mean), 2 (first token) or 3 (last). Serve a reranker's original"
        raise metadata.refusal(Keys.LLM.POOLING_TYPE, wanted)
    return _MODES.get(PoolingType(kind))


def pooling_files(metadata: Metadata) -> dict[str, Any]:
    """With these, vLLM serves it as an embedder. llama.cpp normalizes too."""
    if (mode := pooling_mode(metadata)) is None:
        return {}
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    return {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in modules.items()
        ],
        "1_Pooling/config.json": {"pooling_mode": mode},
    }
