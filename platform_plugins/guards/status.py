"""Which guards are on, and why any is off."""

import os
from collections.abc import Mapping

from platform_plugins.options import GUARDS, Options


def why_off(options: Options, obstacles: Mapping[str, str | None]) -> dict[str, str]:
    off = {guard: reason for guard, reason in obstacles.items() if reason}
    if os.environ.get("VLLM_RAISE_ON_LOGIT_NANS", "0") != "0":
        off["sentinel"] = (
            "VLLM_RAISE_ON_LOGIT_NANS asks vLLM to stop the engine instead"
        )
    if "sentinel" in off or not options.sentinel:
        off["recovery"] = "it needs the sentinel"
    return off | {g: "the options ask so" for g in GUARDS if not options.runs(g)}


def describe(options: Options, off: Mapping[str, str]) -> str:
    on = "on" if options.enforcing else "observing"
    return ", ".join(
        f"{guard} off ({off[guard]})" if guard in off else f"{guard} {on}"
        for guard in GUARDS
    )
