"""What we ask of the platform that vLLM chose, whether or not it is one of ours."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import vllm.platforms

from platform_plugins.core_kernels import PORTABLE_GEMM
from platform_plugins.hardware import Detection, Hardware, Presence, discover
from platform_plugins.options import options_of
from platform_plugins.reductions import Reductions, resolve_reductions

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.kernels.row_scan import RowScan


class Host:
    """As it stands, this describes a stranger's platform. Ours extend it."""

    is_ours = False
    has_stock_gemms = False
    """Whether vLLM's own kernels run the quantized formats that we register."""
    stock_gemms_take_float32 = False

    @classmethod
    def hardware(cls) -> Hardware:
        ours = _on_the_same_device()
        return Hardware(
            name=type(vllm.platforms.current_platform).__name__,
            detect=lambda: Detection(Presence.USABLE, "vLLM chose it"),
            platform="",
            quantized_gemms=ours.quantized_gemms if ours else (PORTABLE_GEMM,),
        )

    @classmethod
    def activate(cls) -> None:
        """Runs once in each process."""

    @classmethod
    def known_holes(cls, vllm_config: "VllmConfig") -> set[str]:
        """The reductions that `--fp32-reduce auto` switches on."""
        return set()

    @classmethod
    def reductions(cls, vllm_config: "VllmConfig") -> Reductions:
        holes = cls.known_holes(vllm_config)
        return resolve_reductions(options_of(vllm_config), cls.hardware(), holes)

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        """Runs in each worker once its device is up, before the model is built."""

    @classmethod
    def report_sums(cls, vllm_config: "VllmConfig", model: Any) -> None:
        """Logs what the model that was built sums in fp32."""

    @classmethod
    def safe_attention(cls) -> list[str]:
        """Backends that sum in fp32 here, the best first."""
        return [kernel.name for kernel in cls.hardware().attention_backends]

    @classmethod
    def obstacles(cls, vllm_config: "VllmConfig") -> dict[str, str]:
        """The guards that cannot work here, each with the reason."""
        return {}

    @classmethod
    def release_graphs(cls, pool: Any) -> None:
        """Frees any that vLLM's own classes do not hold. The next go into `pool`."""

    @classmethod
    def experts_result(cls, output: Any) -> Any:
        """What an expert layer's method must return."""
        return output

    @classmethod
    def row_scan(cls) -> "RowScan":
        """The sentinel's kernel, which runs at every step."""
        from platform_plugins.kernels.row_scan import scan_rows

        return scan_rows


def host() -> Any:
    platform = vllm.platforms.current_platform
    return platform if isinstance(platform, Host) else _stranger()


@cache
def _stranger() -> type[Host]:
    ours = _on_the_same_device()
    package = type(vllm.platforms.current_platform).__module__.partition(".")[0]
    return resolve_name(ours.hosts[package]) if ours and package in ours.hosts else Host


def _on_the_same_device() -> Hardware | None:
    device_type = vllm.platforms.current_platform.device_type
    return next((h for h in discover().values() if h.device_type == device_type), None)
