"""Writes a copy of DistilGPT2 that computes the same, with activations past float16.

Larger models, such as Gemma 3, are like this as they come.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, FACTOR = "distilbert/distilgpt2", 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
folder = parser.parse_args().folder

model = AutoModelForCausalLM.from_pretrained(NAME)
with torch.no_grad():
    for name, parameter in model.named_parameters():
        # All that writes to the residual stream grows, and the norms take it out again.
        if any(part in name for part in ("wte", "wpe", "c_proj")):
            parameter *= FACTOR
        elif "ln_f" in name:  # the head is the embedding, which grew
            parameter /= FACTOR
model.config.layer_norm_epsilon *= FACTOR**2
model.save_pretrained(folder)
AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
