"""A checkpoint from ModelOpt's own exporter, and the model that it stands for."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB_SIZE


def export_nvfp4(model, tokenizer, folder):
    """With the FP8 cache that ModelOpt's script asks for by default."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from modelopt.torch.quantization.utils import update_quant_cfg_with_kv_cache_quant

    model.config.architectures = [type(model).__name__]
    model.bfloat16()
    twin = copy.deepcopy(model).float()
    settings = update_quant_cfg_with_kv_cache_quant(
        copy.deepcopy(mtq.NVFP4_DEFAULT_CFG), mtq.FP8_KV_CFG["quant_cfg"]
    )
    tokens = torch.randint(VOCAB_SIZE, (2, 64))
    mtq.quantize(model, settings, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder / "nvfp4")
    twin.save_pretrained(folder / "twin")
    stored = load_file(folder / "nvfp4/model.safetensors")
    plain = {
        n: t.clone() for n, t in load_file(folder / "twin/model.safetensors").items()
    }
    for name, tensor in plain.items():
        if f"{name}_scale_2" in stored:
            packed = NVFP4QTensor(tensor.shape, torch.float32, stored[name])
            tensor[:] = packed.dequantize(
                scale=stored[f"{name}_scale"],
                double_scale=stored[f"{name}_scale_2"],
                block_sizes={-1: 16},
            )
    save_file(plain, folder / "twin/model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder / "nvfp4")
    return folder / "nvfp4", folder / "twin"
