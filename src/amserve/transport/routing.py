"""Selection of a server for each request, by shard, recent failures and rendezvous hashing."""

import hashlib
import os
import time
from collections.abc import Iterator

from amserve.api import messages
from amserve.api.errors import WrongShard
from amserve.api.messages import ListChannelsRequest, Request
from amserve.transport.settings import ConnectionSettings

# How long a failed server is ranked below the others.
_COOLDOWN_SECONDS = 30.0


class ShardRouter:
    """Routes requests among `settings.addresses`, and learns their shards from responses."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self.settings = settings
        # Set while `select_address` has no choice to make and no request to modify.
        self.fixed_address = settings.addresses[0] if len(settings.addresses) == 1 else None
        self._shard_count = 0  # 0 until a cluster has responded
        self._shards: dict[str, int] = {}
        self._failure_times: dict[str, float] = {}
        # Each set's maximum only grows, with no lock that an interrupt or a fork could leak.
        self._positions: dict[str, set[int]] = {}
        self._client_id = os.urandom(8).hex()

    def select_address(self, request: Request) -> str:
        """Return the address to send `request` to.

        In a cluster, also set a read's `min_position` to this client's last write to the channel,
        which gives read-your-writes consistency.
        """
        if self.fixed_address:
            return self.fixed_address
        addresses = self.settings.addresses
        if self._shard_count and isinstance(request, messages.ReadRequest):
            request.min_position = max(tuple(self._positions.get(request.channel, ())), default=0)
        if len(addresses) == 1:
            return addresses[0]
        # Rendezvous hashing (Thaler and Ravishankar, 1998, "Using name-based mappings to increase
        # hit rates"). Keying writes by channel sends them to one replica, which avoids conflicts.
        # Keying reads by client spreads them over the replicas.
        key = request.channel if isinstance(request, messages.MutationRequest) else self._client_id
        cooldown_start = time.monotonic() - _COOLDOWN_SECONDS

        def get_rank(address: str) -> tuple[float, bytes]:
            failure_time = max(self._failure_times.get(address, cooldown_start), cooldown_start)
            return failure_time, hashlib.blake2s(f"{address} {key}".encode()).digest()

        # If no server is known for the shard, another one responds with WrongShard.
        return min(self._get_candidates(self._get_shard(request)) or addresses, key=get_rank)

    def build_list_requests(self) -> Iterator[ListChannelsRequest]:
        """Yield a request per shard that may have a known server. WrongShard means it has none."""
        if not self._shard_count:
            yield ListChannelsRequest("")
        for shard in range(self._shard_count):
            if self._get_candidates(shard):
                yield ListChannelsRequest("", shard)

    def record_response(self, address: str, request: Request, response: object) -> None:
        """Learn the shard of `address`, or the log position of `request`, from `response`."""
        if type(response) is messages.ListChannelsResponse and response.shards:
            self._shard_count, self._shards[address] = response.shards, response.shard
            self.fixed_address = None
        elif self._shard_count and type(response) is messages.WriteResponse:
            positions = self._positions.setdefault(request.channel, set())
            positions.add(response.position)
            positions.difference_update(sorted(positions)[:-1])

    def record_failure(self, address: str) -> None:
        """Rank `address` below the other servers for the cooldown period."""
        self._failure_times[address] = time.monotonic()

    def record_wrong_shard(self, address: str, error: WrongShard) -> bool:
        """Record the shard of `address`. Return whether another server may own `error.shard`."""
        self._shards[address] = error.asked
        return error.shards == self._shard_count and bool(self._get_candidates(error.shard))

    def _get_shard(self, request: Request) -> int | None:
        if isinstance(request, ListChannelsRequest):
            return request.shard
        shard_count = self._shard_count
        return messages.get_shard_index(request.channel, shard_count) if shard_count else None

    def _get_candidates(self, shard: int | None) -> list[str]:
        addresses, shards = self.settings.addresses, self._shards
        return [address for address in addresses if shard in (None, shards.get(address, shard))]
