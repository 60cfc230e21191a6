"""The README's before and after."""

import pytest

from tests.support.commands import run
from tests.support.models import DISTILGPT2
from tests.support.oracle import assert_greedy
from tests.support.server import REPOSITORY, Server

PROMPT = "The capital of France is"


@pytest.mark.full
def test_before_and_after(tmp_path):
    example = REPOSITORY / "examples/overflowing_model.py"
    run("python", example, tmp_path).check_returncode()
    with Server(tmp_path, "--dtype", "float16", "--guards", "off") as server:
        assert server.complete(PROMPT).text == "!!!!!!!!"
    with Server(tmp_path, "--dtype", "float16") as server:
        choice = server.complete(PROMPT, logprobs=0)
    assert_greedy(DISTILGPT2, choice, "float16")
    assert f'"{choice.text}"' in (REPOSITORY / "README.md").read_text()
