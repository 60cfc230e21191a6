"""What `vllm` runs, when one of vLLM's tests starts a server."""

import os
import sys

from on_a_simulated_card import prepare

if __name__ == "__main__":
    # The tests ask for spawn, and only a forked engine inherits the card.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    prepare()
    from vllm.entrypoints.cli.main import main

    # Warm-up fills the largest batch, in Triton's interpreter.
    sys.argv += ["--max-num-seqs=4", "--max-num-batched-tokens=64", "--host=127.0.0.1"]
    main()
