"""Run as a program, it fails if this vLLM lacks what our chosen platform relies on."""

import sys

from vllm.platforms import current_platform

from platform_plugins import reliance
from platform_plugins.engine.platforms.tritonless import TritonlessPlatform


def why_unfit() -> str | None:
    is_tritonless = isinstance(current_platform, TritonlessPlatform)
    needs = ["core", "formats", "platforms", current_platform.hardware().name]
    why = next(
        filter(None, map(reliance.broken, needs + ["tritonless"] * is_tritonless)), None
    )
    if why or not is_tritonless:
        return why
    from platform_plugins.engine.torch_runner import misfits

    return next(misfits(), None)


if __name__ == "__main__":
    sys.exit(why_unfit())
