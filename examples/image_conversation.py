"""Asks a running `vllm serve` three questions about one image."""

import argparse
import base64
import mimetypes
from pathlib import Path

from openai import OpenAI

QUESTIONS = ["What is in this picture?", "What colours stand out?", "Give it a title."]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", type=Path)
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()
client = OpenAI(base_url=args.url, api_key="unused")
model = client.models.list().data[0].id

kind = mimetypes.guess_type(args.image)[0] or "image/png"
url = f"data:{kind};base64,{base64.b64encode(args.image.read_bytes()).decode()}"
messages = []
for question in QUESTIONS:
    # Each turn repeats the ones before it, so the server finds them in its cache.
    content = [] if messages else [{"type": "image_url", "image_url": {"url": url}}]
    content.append({"type": "text", "text": question})
    messages.append({"role": "user", "content": content})
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=80
    )
    answer = reply.choices[0].message.content
    messages.append({"role": "assistant", "content": answer})
    print(f"> {question}\n{answer}\n")
