"""Asks a running `vllm serve` for JSON that fits a schema."""

import argparse
import json

from openai import OpenAI

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "is_capital": {"type": "boolean"},
    },
    "required": ["name", "is_capital"],
    "additionalProperties": False,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
client = OpenAI(base_url=parser.parse_args().url, api_key="unused")

(choice,) = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Describe a city in France, in JSON."}],
    temperature=0,
    max_tokens=200,
    # With no free whitespace and a bounded string, the answer has to end.
    extra_body={"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
).choices
if choice.finish_reason != "stop":  # "length", or "repetition" from the runaway guard
    raise SystemExit(f"The JSON is incomplete: {choice.finish_reason}")
print(json.loads(choice.message.content))
