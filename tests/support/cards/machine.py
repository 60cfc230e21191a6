"""Importing this puts the card that `SIMULATED_CARD` names in the machine."""

import os

from tests.support.cards import CARDS
from tests.support.cards.driver import install_driver
from tests.support.cards.host import run_on_host

card = CARDS[os.environ["SIMULATED_CARD"]]
install_driver(card)
run_on_host(card)
