"""Importing this puts the card that `SIMULATED_CARD` names in the machine."""

import os

from tests.support.cards import CARDS, driver, graphs, kernels, memory, runtime

card = CARDS[os.environ["SIMULATED_CARD"]]
driver.install(card)
runtime.install(card)
memory.install(card)
graphs.install()
kernels.install(card)
