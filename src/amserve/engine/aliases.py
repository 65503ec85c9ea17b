"""Aliases: names that stand for a channel. They share the channels' namespace."""

import time
from contextlib import suppress

from amserve.api import messages
from amserve.api.errors import AlreadyExists, InvalidArgument, NotFound, Overloaded, WrongShard
from amserve.api.messages import ReadRequest, Request, SetAliasRequest, WriteResponse
from amserve.engine.log import DatabaseLog
from amserve.engine.registry import ChannelRegistry
from amserve.engine.state import ChannelState
from amserve.memories import ALIAS_KIND
from amserve.memories.alias import AliasOptions

_NAME_REQUEST_TYPES = (
    messages.DropRequest,
    messages.RestoreRequest,
    messages.SetAliasRequest,
    messages.DropAliasRequest,
    messages.ListChannelsRequest,
)
_ROUTED_TYPES = (ReadRequest, messages.MutationRequest)


def follows_alias(request: Request) -> bool:
    """Return whether `request` applies to the channel behind an alias, rather than to the name."""
    if type(request) is messages.CreateRequest:
        return request.exist_ok
    return not isinstance(request, _NAME_REQUEST_TYPES)


class AliasTable:
    """The aliases among the channels of `registry`, which are stored in `log`."""

    def __init__(self, registry: ChannelRegistry, log: DatabaseLog) -> None:
        self._registry, self._channels, self._log = registry, registry.channels, log

    def find_target(self, name: str) -> str | None:
        """Return the channel behind `name`, or None if it is not an alias. Never blocks."""
        channel = self._channels.get(name)
        if channel is None or type(options := channel.state.options) is not AliasOptions:
            return None
        return options.target

    def redirect_request(self, request: Request, target: str) -> None:
        """Address `request`, which names an alias, to the alias's `target`. Never blocks.

        Raises:
            Overloaded: This replica has not applied a write that may have switched the alias.
            WrongShard: Another shard has `target`.
            NotFound: `target` has become an alias.
        """
        name, channel = request.channel, self._channels.get(target)
        if self._log.is_shared and isinstance(request, ReadRequest):
            # The client's last write to the name went either to the alias or to its target.
            has_target_write = channel and channel.state.position >= request.min_position
            alias_read = messages.InfoRequest(name) if has_target_write else request
            if not (self._log.is_current(alias_read) and (alias := self._channels.get(name))):
                raise build_lag_error(name)
            # Channels are applied independently, so the switch may have overtaken target's writes.
            request.min_position = max(request.min_position, alias.state.position)
        if channel is None:
            try:
                self._log.check_route(target)
            except WrongShard as error:
                error.target = target
                raise
        elif channel.state.kind == ALIAS_KIND:
            raise NotFound(f"the channel {target!r} behind the alias {name!r} has been dropped")
        request.channel = target
        if isinstance(request, _ROUTED_TYPES):
            request.alias = name

    def is_stale(self, request: Request) -> bool:
        """Return whether the alias that `request` was redirected from has changed since."""
        alias = getattr(request, "alias", "")
        return bool(alias) and self.find_target(alias) != request.channel

    def check_target(self, target: str) -> None:
        """Raise unless `target` is a channel. One of another shard cannot be checked."""
        with suppress(WrongShard):
            request = messages.InfoRequest(target)
            self._log.run_read(request, lambda _: self._registry.get_channel(target))
        if self.find_target(target) is not None:
            raise InvalidArgument(f"{target!r} is an alias, not a channel", argument="name")

    def set_alias(self, request: SetAliasRequest) -> WriteResponse:
        """Create or switch an alias. The caller holds the lock on its name."""
        name, target, registry = request.channel, request.target, self._registry
        if response := registry.find_cached_response(request):
            return response
        if registry.has_channel(name) and self.find_target(name) is None:
            raise AlreadyExists(f"{name!r} is a channel, so it cannot be an alias")
        state = ChannelState(ALIAS_KIND, AliasOptions(key_dim=1, target=target))
        return self._log.install_state(state, request, time.time())

    def split_listing(
        self, listing: messages.ListChannelsResponse
    ) -> messages.ListChannelsResponse:
        """Move the aliases in `listing.names` to `listing.aliases`, and return `listing`."""
        targets = {name: self.find_target(name) for name in listing.names}
        listing.names = [name for name, target in targets.items() if target is None]
        listing.aliases = {name: target for name, target in targets.items() if target is not None}
        return listing


def build_lag_error(alias: str) -> Overloaded:
    """Return the retryable error for a request that was concurrent with a change of `alias`."""
    return Overloaded(f"the alias {alias!r} has a write that is still being applied")
