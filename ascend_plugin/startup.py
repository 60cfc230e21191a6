"""Checks on the running device, which hold even where detection was overridden."""

from ascend_plugin import software


def check_device() -> None:
    """Call once torch-npu is imported and the device is set."""
    import torch
    import torch_npu

    # The environment comes first: for INF_NAN_MODE_ENABLE=0, torch-npu's query raises
    # an error that advises forcing saturation mode.
    problem = (
        software.long_prompt_problem(torch_npu.__version__)
        or software.saturation_problem()
    )
    if problem is None and not torch.npu.utils.is_support_inf_nan():  # type: ignore[attr-defined]
        problem = (
            f"{software.SATURATION} If neither is set, the chip has no other mode: "
            "use an Atlas A2 (910B)."
        )
    if problem:
        raise RuntimeError(f"Cannot serve on this Ascend card: {problem}")
