"""`python -m tests.support.cards CARD serve ...` is `vllm serve` on that card."""

import sys

from tests.support.cards import CARDS
from tests.support.cards.driver import install_driver
from tests.support.cards.host import FLAGS, run_on_host

card = CARDS[sys.argv.pop(1)]
install_driver(card)
run_on_host(card)
sys.argv[3:3] = FLAGS

from vllm.entrypoints.cli.main import main  # noqa: E402

main()
