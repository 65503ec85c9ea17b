"""Merges the small recalls that arrive in one iteration of the event loop."""

import asyncio
from collections.abc import Callable
from itertools import batched, count
from typing import Any

import msgspec
import numpy as np

from amserve.api.messages import RecallResponse, slice_rows
from amserve.server.dispatch import Dispatcher
from amserve.server.http.unary_call import UnaryCall
from amserve.transport.merging import get_merge_key

# A larger batch would be split between threads, whose wake-ups cost more CPU than merging saves.
_BATCHES_PER_INLINE_LIMIT = 4


class RecallBatcher:
    """Executes compatible one-row recalls as one request, on the event loop.

    Args:
        dispatcher: Executes the requests.
        on_complete: Receives each call that `UnaryCall.try_send_rows` did not answer, with what
            `Dispatcher.try_execute_inline` returns for it.
    """

    def __init__(
        self, dispatcher: Dispatcher, on_complete: Callable[[UnaryCall, Any], None]
    ) -> None:
        self._dispatcher = dispatcher
        self._on_complete = on_complete
        self._call_soon = asyncio.get_running_loop().call_soon
        self._pending: list[UnaryCall] = []

    def add_call(self, call: UnaryCall) -> None:
        """Execute the recall of `call` once all the ready sockets have been read."""
        if not self._pending:
            self._call_soon(self._execute_pending)
        self._pending.append(call)

    def _execute_pending(self) -> None:
        pending, self._pending = self._pending, []
        if len(pending) == 1:
            self._execute_alone(pending[0])
            return
        groups: dict[Any, list[UnaryCall]] = {}
        for call in pending:
            request: Any = call.request
            if len(request.cues) == 1 and not request.options and (key := get_merge_key(request)):
                groups.setdefault(key, []).append(call)
            else:
                self._execute_alone(call)
        for group in groups.values():
            request = group[0].request
            channel, k = self._dispatcher.engine.find_open_channel(request.channel), request.k
            memory = channel and channel.state.memory
            max_rows = memory.get_max_inline_rows(request.max_staleness) if memory else 0
            batch_size = max(max_rows // (max(k, 1) * _BATCHES_PER_INLINE_LIMIT), 1)
            for batch in batched(group, batch_size, strict=False):
                if len(batch) == 1 or not self._try_execute_merged(batch, k):
                    for call in batch:
                        self._execute_alone(call)

    def _execute_alone(self, call: UnaryCall) -> None:
        outcome = self._dispatcher.try_execute_inline(call.request, call.arrival_time, "http")
        if not (
            type(outcome) is RecallResponse and call.try_send_rows(outcome, 0, len(outcome.scores))
        ):
            self._on_complete(call, outcome)

    def _try_execute_merged(self, batch: tuple[UnaryCall, ...], k: int) -> bool:
        requests: list[Any] = [call.request for call in batch]
        cues = np.concatenate([request.cues for request in requests])
        merged = msgspec.structs.replace(requests[0], cues=cues)
        arrival_time = batch[0].arrival_time
        response = self._dispatcher.try_execute_inline(merged, arrival_time, "http", len(batch))
        if response is None:
            return False
        for start, call in zip(count(0, k), batch):
            if not call.try_send_rows(response, start, start + k):
                self._on_complete(call, slice_rows(response, start, start + k))
        return True
