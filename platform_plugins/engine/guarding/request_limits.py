"""Limits on a request that vLLM lacks, or checks too late to protect the engine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder
from vllm.v1.worker.gpu.sample import logit_bias

from platform_plugins.mixing import Stock, patch
from platform_plugins.refusals import refuse

if TYPE_CHECKING:
    from vllm.pooling_params import PoolingParams

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda _: None)


def check_parameters(
    params: SamplingParams | PoolingParams | None, others: Mapping[str, object]
) -> None:
    try:
        _check_parameters(params, others)
    except VLLMValidationError as error:
        refuse(error)


def _check_parameters(
    params: SamplingParams | PoolingParams | None, others: Mapping[str, object]
) -> None:
    _check_sendable({"params": params, **others})
    if isinstance(params, SamplingParams):
        _check_sampling(params)
        if params.min_tokens:
            # The model's own end tokens are added after this check, so leave them room.
            _check_length(
                params, "stop_token_ids", logit_bias.MAX_NUM_STOP_TOKEN_IDS - 16
            )


@dataclass(frozen=True)
class _Undecodable:
    """What vLLM needs of a request to send its client an error."""

    request_id: str
    client_index: int
    why: str


@cache
def hold_in_engine() -> None:
    """For a front end that has none of our code."""

    @patch(MsgpackDecoder, "decode")
    def keep_reading(stock: Stock, self: MsgpackDecoder, frames: Any) -> Any:
        """Parameters check themselves as they are decoded, in the engine's one thread
        for input. An error would end that thread."""
        try:
            return stock(self, frames)
        except (VLLMValidationError, msgspec.ValidationError) as error:
            if self.decoder.type is not EngineCoreRequest:
                raise
            values = msgspec.msgpack.decode(frames[0])
            fields = dict(
                zip(EngineCoreRequest.__struct_fields__, values, strict=False)
            )
            client_index = fields.get("client_index", 0)
            return _Undecodable(fields["request_id"], client_index, str(error))

    @patch(EngineCore, "preprocess_add_request")
    def check_limits(
        stock: Stock, self: EngineCore, request: EngineCoreRequest
    ) -> tuple[Request, int]:
        if isinstance(request, _Undecodable):
            raise VLLMValidationError(request.why)
        # First, since it keeps the front end's cache of images in step with its own.
        prepared = stock(self, request)
        if (params := request.sampling_params) is not None:
            try:
                _check_sampling(params)
                if params.min_tokens:
                    most = logit_bias.MAX_NUM_STOP_TOKEN_IDS
                    _check_length(params, "all_stop_token_ids", most)
            except VLLMValidationError as error:
                refuse(error)
        return prepared


def _check_sampling(params: SamplingParams) -> None:
    _check_length(params, "allowed_token_ids", logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS)
    _check_length(params, "logit_bias", logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS)
    check_logit_bias(params.logit_bias)
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise VLLMValidationError(
            "seed must fit in a signed 64-bit integer.", parameter="seed"
        )


def check_logit_bias(biases: Mapping[Any, float] | None) -> None:
    if any(map(math.isnan, (biases or {}).values())):
        refuse(VLLMValidationError("logit_bias holds a NaN.", parameter="logit_bias"))


def _check_sendable(fields: Mapping[str, object]) -> None:
    """JSON and Python hold values that the engine's messages cannot."""
    for name, value in fields.items():
        try:
            _encoder.encode(value)
        except (OverflowError, UnicodeError) as error:
            if isinstance(value, msgspec.Struct):
                _check_sendable(msgspec.structs.asdict(value))
            fault = (
                "a number that does not fit in 64 bits"
                if isinstance(error, OverflowError)
                else "a lone surrogate, which is not Unicode text"
            )
            raise VLLMValidationError(
                f"{name} holds {fault}.", parameter=name
            ) from None


def _check_length(params: SamplingParams, name: str, limit: int) -> None:
    length = len(getattr(params, name) or ())
    if length > limit:
        raise VLLMValidationError(
            f"{name} has {length} entries, but at most {limit} are supported.",
            parameter=name,
        )
