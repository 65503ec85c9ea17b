"""Validation of a request against the capabilities of one channel."""

from amserve.api.errors import InvalidArgument
from amserve.api.messages import (
    DeleteRequest,
    DropScopeRequest,
    Identifier,
    StoreRequest,
    TrainRequest,
    UpdateRequest,
    WriteRequest,
)
from amserve.api.validation import check_request
from amserve.encoders.validation import check_vectors
from amserve.engine.state import ChannelState
from amserve.memories.base import Target


def check_scope(scope: Identifier | None, state: ChannelState) -> None:
    """Reject a scope if the channel does not support scopes."""
    if scope is not None and not state.memory.supports_scopes:
        raise InvalidArgument(f"this {state.kind} channel takes no scope", argument="scope")


def check_entry_access(scope: Identifier | None, verb: str, state: ChannelState) -> None:
    """Reject the operation `verb` on entries if the channel has none, or an unsupported scope."""
    if state.memory.capacity == 0:
        raise InvalidArgument(f"this {state.kind} channel keeps no entries, so it has no {verb}")
    if scope is not None:
        check_scope(scope, state)


def check_metadata_support(value: object, argument: str, state: ChannelState) -> None:
    """Reject the `value` of `argument`, metadata or a filter, if the channel has no metadata."""
    if value is not None and not state.memory.supports_metadata:
        raise InvalidArgument(
            f"{argument} needs kind='sparse'; this {state.kind} channel keeps no metadata",
            argument=argument,
        )


def check_write(request: WriteRequest, state: ChannelState) -> None:
    """Reject a write that is malformed or that the channel does not support."""
    check_request(request)
    memory = state.memory
    if isinstance(request, TrainRequest):
        if memory.train_target is None:
            raise InvalidArgument(f"this {state.kind} channel has no train; use store")
        if memory.train_target == "values" and request.labels is not None:
            raise InvalidArgument("this channel learns values, not labels", argument="labels")
        if memory.train_target == "labels" and request.values is not None:
            raise InvalidArgument("this channel learns labels, not values", argument="values")
        _check_rows(request, state, memory.train_target)
        return
    if isinstance(request, (StoreRequest, UpdateRequest)):
        check_entry_access(request.scope, request.verb, state)
        if request.ttl is not None and not memory.supports_ttl:
            raise InvalidArgument(f"this {state.kind} channel takes no ttl", argument="ttl")
        if request.metadata and any(request.metadata):
            check_metadata_support(request.metadata, "metadata", state)
        if isinstance(request, StoreRequest):
            _check_rows(request, state, memory.store_target)
        elif memory.store_target == "labels" and request.labels and None in request.labels:
            raise InvalidArgument(
                "is missing, and every entry of this channel needs a label",
                argument="labels",
                row=request.labels.index(None),
            )
    elif isinstance(request, DeleteRequest | DropScopeRequest):
        check_entry_access(request.scope, request.verb, state)
        check_metadata_support(getattr(request, "where", None), "where", state)
    else:
        check_scope(getattr(request, "scope", None), state)


def _check_rows(
    request: StoreRequest | TrainRequest, state: ChannelState, target: Target | None
) -> None:
    memory, key_dim = state.memory, state.options.key_dim
    check_vectors(request.keys, key_dim, "keys", memory.directional, memory.allows_missing)
    if not len(request.keys):
        return
    if request.values is not None:
        if memory.value_dim is None:
            raise InvalidArgument(
                "this channel has no value_dim, so it takes no values", argument="values"
            )
        check_vectors(request.values, memory.value_dim, "values")
    elif target == "values" and not (memory.autoassociative and memory.value_dim == key_dim):
        raise InvalidArgument(
            f"{request.verb} needs values of length value_dim={memory.value_dim}", argument="values"
        )
    if target == "labels" and (request.labels is None or None in request.labels):
        raise InvalidArgument(f"{request.verb} needs a label for each row", argument="labels")
