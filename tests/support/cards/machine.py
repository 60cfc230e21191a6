"""Importing this puts the card that `SIMULATED_CARD` names in the machine."""

import gc
import os

from tests.support.cards import CARDS, driver, graphs, kernels, memory, runtime

gc.disable()  # collections would take a third of the time of vLLM's imports
card = CARDS[os.environ["SIMULATED_CARD"]]
driver.install(card)
runtime.install(card)
memory.install(card)
graphs.install()
kernels.install(card)
gc.freeze()
gc.enable()
