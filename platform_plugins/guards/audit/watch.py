"""Follows every request, and holds a suspect's output back until it is verified."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from cachetools import LRUCache
from vllm.v1.request import Request, RequestStatus

from platform_plugins.checks.agreement import EXTRA_TOKENS
from platform_plugins.guards.audit import DISAGREEMENTS, VERIFIED
from platform_plugins.guards.audit.requests import Client
from platform_plugins.guards.audit.signs import (
    FEWEST_ROWS,
    MARGIN,
    WINDOW,
    Signs,
    Trail,
    loops,
)
from platform_plugins.guards.audit.verification import Finding, Verification
from platform_plugins.guards.shared.eviction import cached_ids, evict_cached
from platform_plugins.guards.shared.fault import OwnRequest, takes_output
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import BlockHash
    from vllm.v1.core.sched.scheduler import Scheduler

logger = get_logger(__name__)

_TOKENS_BETWEEN_LOOKS, _FEWEST_NEW_ROWS = 8, 4
# Hotter text is meant to be uncertain, so it says nothing of the usual level.
_USUAL_TEMPERATURE = 1.0


class Watch:
    """Gives each request an `audit_trail`, which is None if it cannot be verified."""

    def __init__(
        self,
        scheduler: Scheduler,
        floor: float,
        longest: int,
        on_fault: Callable[[], None],
    ) -> None:
        self._scheduler, self._guards = scheduler, scheduler.guards
        self._floor, self._on_fault = floor, on_fault
        self._longest = longest - EXTRA_TOKENS - 1
        self._enforcing = self._guards.options.enforcing
        self._every_reply = self._guards.options.audit_every_reply
        self._signs = Signs(scheduler.vllm_config.model_config.get_vocab_size())
        self._spoilt_prefixes: LRUCache[BlockHash, None] = LRUCache(4096)
        self.verifying: dict[Request, Client] = {}

    def take_readings(self, flags: dict[str, int]) -> None:
        requests = self._scheduler.requests
        for name, flag in flags.items():
            request = requests.get(name)
            if flag <= 0 or request is None or not takes_output(request):
                continue
            if not hasattr(request, "audit_trail"):
                request.audit_trail = self._begin(request)
            if (trail := request.audit_trail) is None:
                continue
            position = request.num_tokens
            if position >= trail.next_look:
                trail.next_look = position + _TOKENS_BETWEEN_LOOKS
                self._look_at(request, trail)
            trail.positions.append(position)
            trail.flags.append(flag)

    def request_finished(self, request: Request) -> None:
        self._signs.note_request()
        if trail := getattr(request, "audit_trail", None):
            self._look_at(request, trail)
            if request not in self.verifying:
                self._learn_from(request, trail)

    def request_added(self, request: Request) -> None:
        """A connector cannot be told to forget a block, so it is not asked again."""
        if not self._spoilt_prefixes:
            return
        spoilt = [key for key in request.block_hashes if key in self._spoilt_prefixes]
        manager = self._scheduler.kv_cache_manager
        if spoilt and not cached_ids(manager, spoilt[-1:]):
            # With any limit, vLLM reads only its own cache.
            limit = request.get_max_cache_hit_length()
            request.prefix_cache_hit_limit = limit

    def has_hit_a_cache(self, request: Request) -> bool:
        trail = getattr(request, "audit_trail", None)
        return trail is not None and trail.cached + trail.loaded > 0

    def forget_all(self) -> None:
        """What was decoded so far may be of other weights than a prefill would have."""
        self._signs.forget_faults()
        for request in [*self._scheduler.requests.values(), *self.verifying]:
            request.audit_trail = None
            if client := self.verifying.get(request):
                client.cancel("The engine was paused, or its workers were called.")
            self._scheduler.outbox.release(request)

    def pause_suspects(self) -> None:
        """So that a suspect's steps, and their rounding, are as they would have been.

        One whose verification finds no room goes on, since it may be what fills it.
        """
        for request, client in self.verifying.items() if self._enforcing else ():
            if client.is_new or any(
                own.status == RequestStatus.RUNNING for own in client.requests.values()
            ):
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, self._scheduler.current_step + 2
                )

    def _begin(self, request: Request) -> Trail | None:
        if isinstance(request, OwnRequest) or (stats := request.prefill_stats) is None:
            return None
        if not _can_be_repeated(request):
            _warn_of_unwatched_requests()
            return None
        if self._holds_throughout(request):
            self._scheduler.outbox.hold(request)
        trail = Trail(stats.num_local_cached_tokens, stats.num_external_cached_tokens)
        trail.next_look = request.num_tokens + FEWEST_ROWS
        return trail

    def _holds_throughout(self, request: Request) -> bool:
        """A front end ends a reply at a stop string, and does not ask the engine."""
        has_stop = bool(request.sampling_params.stop)
        return self._every_reply and self._enforcing and has_stop

    def _look_at(self, request: Request, trail: Trail) -> None:
        uncertainty = trail.uncertainty()
        trail.peak = max(trail.peak, uncertainty)
        if request in self.verifying:
            return
        if self._is_owed(request, trail) or self._is_suspect(
            request, trail, uncertainty
        ):
            self._verify(request, trail)

    def _is_owed(self, request: Request, trail: Trail) -> bool:
        if not self._every_reply:
            return False
        has_doubled = len(trail.flags) >= max(WINDOW, 2 * trail.verified_rows)
        is_waited_for = has_doubled and self._holds_throughout(request)
        return request.is_finished() or is_waited_for

    def _is_suspect(self, request: Request, trail: Trail, uncertainty: float) -> bool:
        # So its verifications come to at most twice its own tokens.
        if trail.spent > request.num_tokens:
            return False
        if len(trail.flags) - trail.verified_rows < _FEWEST_NEW_ROWS:
            return False
        # What a verification has cleared is no sign until the request doubles, or ends.
        has_doubled = request.num_tokens >= 2 * trail.verified_length
        is_due = has_doubled or request.is_finished()
        is_new = is_due or uncertainty > MARGIN + trail.cleared_uncertainty
        may_loop = is_due or not trail.is_loop_cleared
        return self._signs.are_shown(
            uncertainty if is_new else 0, request.output_token_ids if may_loop else ()
        )

    def _verify(self, request: Request, trail: Trail) -> None:
        tokens = tuple(request.all_token_ids[: self._longest])
        verification = Verification(tokens, trail, self._floor)
        if not verification or self._scheduler.is_on_hold:
            self._scheduler.outbox.release(request)
            return
        trail.verified_rows += len(verification)
        trail.verified_length = len(tokens)
        trail.cleared_uncertainty = trail.uncertainty()
        trail.is_loop_cleared = loops(request.output_token_ids)
        if self._enforcing:
            self._scheduler.outbox.hold(request)
        client = self.verifying[request] = Client(self._scheduler, request)
        client.start(verification.run(), partial(self._conclude, request, trail), True)

    def _conclude(self, request: Request, trail: Trail, found: Finding | None) -> None:
        client = self.verifying.pop(request)
        if found is None or found.failure:
            why = found.failure if found else client.excuse
            logger.warning("The audit cannot verify %r. %s", request.request_id, why)
            request.audit_trail = None
            self._scheduler.outbox.release(request)
            return
        if not trail.spent:
            self._guards.count(VERIFIED)
        trail.spent += found.spent
        logger.debug("Verified %r: gap %.4f.", request.request_id, found.gap)
        self._signs.note_verdict(was_wrong=bool(found.source))
        if found.source:
            self._catch(request, trail, found)
            return
        if request.is_finished():  # it may have ended meanwhile, with more tokens
            self._look_at(request, trail)
        if request in self.verifying:
            return
        self._scheduler.outbox.release(request)
        if request.is_finished():
            self._learn_from(request, trail)
        elif self._holds_throughout(request):
            self._scheduler.outbox.hold(request)

    def _catch(self, request: Request, trail: Trail, found: Finding) -> None:
        request.audit_trail = None
        self._guards.count(DISAGREEMENTS)
        action = "fails" if self._enforcing else "would fail"
        # %r, because a client can choose part of its request id.
        logger.error("The audit %s request %r. %s", action, request.request_id, found)
        if self._enforcing:
            manager = self._scheduler.kv_cache_manager
            evict_cached(manager, request.block_hashes)
            blocks = (trail.cached + trail.loaded) // manager.block_pool.hash_block_size
            if blocks and self._scheduler.connector is not None:
                self._spoilt_prefixes[request.block_hashes[blocks - 1]] = None
            message = f"{found} Those blocks are evicted, so a retry can succeed."
            self._scheduler.fail_request(request, "wrong_output", message)
        self._on_fault()

    def _learn_from(self, request: Request, trail: Trail) -> None:
        is_usual = request.sampling_params.temperature <= _USUAL_TEMPERATURE
        if is_usual and len(trail.flags) >= FEWEST_ROWS:
            self._signs.levels.add(trail.peak)


@cache
def _warn_of_unwatched_requests() -> None:
    logger.warning(
        "The audit cannot verify a request whose input is embeddings, a stream, an "
        "image that has left the engine or an adapter that reloads."
    )


def _can_be_repeated(request: Request) -> bool:
    """Whether the engine still has all that the model was given."""
    if request.resumable:
        return False
    if request.lora_request and request.lora_request.load_inplace:
        return False
    # A worker reads an image in shared memory only once.
    has_images = all(
        image.data is not None
        and "address" not in image.data
        and not getattr(image, "is_metadata_only", False)
        for image in request.mm_features
    )
    return has_images and request.prompt_embeds is None
