"""Decides what an API key may do, and removes from responses what it may not see."""

from collections.abc import Hashable
from typing import Any

import msgspec

from amserve.api import messages
from amserve.api.errors import AmserveError, PermissionDenied, Unauthenticated
from amserve.api.messages import Request
from amserve.engine.aliases import follows_alias
from amserve.engine.engine import Engine
from amserve.server.audit import RefusalLog
from amserve.server.keys import ApiKey, ApiKeys

_ADMIN_TYPES = (messages.SetAliasRequest, messages.DropAliasRequest)
_WRITE_TYPES = (messages.MutationRequest, messages.CheckpointRequest)
# A key with scopes may send only these without naming one.
_UNSCOPED_TYPES = (messages.InfoRequest, messages.ListScopesRequest, messages.CheckpointRequest)


class Caller(msgspec.Struct, frozen=True):
    """The authenticated origin of a call."""

    transport: str  # the listener's name in the metrics
    client: Hashable  # identifies the connection, for fair scheduling; as text, its address
    key_digest: str


class FilteredRead(Request):
    """A listing or an `info` whose response is reduced to the grants of `key`."""

    request: Request
    key: ApiKey

    @property
    def verb(self) -> str:  # type: ignore[override]
        return self.request.verb

    def execute(self, engine: Engine) -> Any:
        """Return the reduced response. It may block."""
        key, request = self.key, self.request
        if isinstance(request, messages.InfoRequest) and request.scope is None and key.scopes:
            request.scope = min(key.scopes, key=repr)  # else the threshold is another scope's
        response = engine.execute(request)
        if isinstance(response, messages.ListChannelsResponse):
            response.names = list(filter(key.grants_channel, response.names))
            aliases = response.aliases.items()
            response.aliases = {alias: name for alias, name in aliases if key.grants_channel(name)}
            return response
        assert key.scopes
        scopes = response
        if isinstance(response, messages.InfoResponse):
            scopes = engine.execute(messages.ListScopesRequest(self.channel))
        pairs = zip(scopes.scopes, scopes.counts, strict=True)
        counts = {scope: count for scope, count in pairs if scope in key.scopes}
        if response is scopes:
            return messages.ListScopesResponse(list(counts.values()), list(counts))
        # The other figures describe all the scopes together.
        response.info |= {"labels": 0, "bytes": 0, "rolling_error": None, "details": {}}
        response.info["entries"] = sum(counts.values())
        return response


class Authorizer:
    """Checks each request against the current grants of its caller's key among `keys`."""

    def __init__(self, keys: ApiKeys, engine: Engine) -> None:
        self.keys = keys
        self._engine, self._aliases = engine, engine.aliases
        self._refusals = RefusalLog()

    def authorize(self, request: Request, caller: Caller) -> Request:
        """Return the request to execute, addressed to the channel behind any alias. Never blocks.

        A refusal is the same whether or not a name outside the key's grants exists.

        Raises:
            Unauthenticated: The key has been revoked.
            PermissionDenied: The key may not send `request`.
            AmserveError: As `AliasTable.redirect_request`.
        """
        key, target = None, self._aliases.find_target(request.channel)
        try:
            key = self.keys.get_key(caller.key_digest)
            if (
                type(request) is messages.RecallRequest
                and target is None
                and _may_recall(request, key)
            ):
                return request
            if is_restricted := not key.is_unrestricted:
                self._check_channel(request, target, key)
                _check_scope(request, key)
            if key.role != "admin":
                _check_role(request, key)
        except (Unauthenticated, PermissionDenied) as error:
            self.record_refusal(error, request.verb, caller, key, request)
            raise
        if target is not None and follows_alias(request):
            self._aliases.redirect_request(request, target)
        if is_restricted and (
            type(request) is messages.ListChannelsRequest
            or (key.scopes and type(request) in (messages.InfoRequest, messages.ListScopesRequest))
        ):
            return FilteredRead(request.channel, request, key)
        return request

    def get_key_name(self, caller: Caller) -> str:
        """Return the name of the key of `caller`, for the audit log."""
        try:
            return self.keys.get_key(caller.key_digest).name
        except Unauthenticated:
            return "(revoked)"

    def record_refusal(
        self,
        error: AmserveError,
        verb: str,
        caller: Caller,
        key: ApiKey | None = None,
        request: Request | None = None,
    ) -> None:
        """Write to the audit log that the call `verb` was refused with `error`."""
        fields = {"key": key and key.name, "call": verb, "status": error.reason}
        fields |= {"transport": caller.transport, "peer": str(caller.client)}
        self._refusals.record_refusal(fields, request)

    def _check_channel(self, request: Request, target: str | None, key: ApiKey) -> None:
        if isinstance(request, messages.ListChannelsRequest):
            return
        name = request.channel
        if target is None:
            required_names = [name]
        else:  # an alias's own name matters only to those who change it
            required_names = [target] if follows_alias(request) else [name, target]
        if not all(map(key.grants_channel, required_names)):
            self._engine.log.check_route(name)  # only its own shard knows an alias
            raise PermissionDenied(f"the API key has no access to the channel {name[:255]!r}")
        if isinstance(request, messages.SetAliasRequest) and not key.grants_channel(request.target):
            message = f"the API key has no access to the channel {request.target[:255]!r}"
            raise PermissionDenied(message)


def _may_recall(request: messages.RecallRequest, key: ApiKey) -> bool:
    """The checks below, reduced to those that concern the most frequent request."""
    has_scope = key.scopes is None or request.scope in key.scopes
    return has_scope and key.grants_channel(request.channel)


def _check_role(request: Request, key: ApiKey) -> None:
    if key.role == "read" and isinstance(request, _WRITE_TYPES):
        raise PermissionDenied(f"the API key is read-only, so it cannot {request.verb}")
    if key.role == "read" and getattr(request, "include_training_rows", False):
        raise PermissionDenied("the API key is read-only, so it cannot export training rows")
    if isinstance(request, _ADMIN_TYPES):
        raise PermissionDenied(f"{request.verb} needs an API key with the admin role")
    if getattr(request, "for_backup", False):
        raise PermissionDenied("a backup needs an API key with the admin role")


def _check_scope(request: Request, key: ApiKey) -> None:
    if key.scopes is None:
        return
    if isinstance(request, _UNSCOPED_TYPES) and getattr(request, "scope", None) is None:
        return
    if isinstance(request, messages.ListChannelsRequest) and not request.for_backup:
        return
    if getattr(request, "all_scopes", False) or not hasattr(request, "scope"):
        message = f"the API key is limited to scopes, and this {request.verb} concerns them all"
        raise PermissionDenied(message)
    if request.scope not in key.scopes:
        scope = "the default scope" if request.scope is None else f"the scope {request.scope!r:.60}"
        raise PermissionDenied(f"the API key has no access to {scope}", argument="scope")
    # A tenant that could lift its own limits could evict the other tenants.
    if isinstance(request, messages.ConfigureRequest) and request.options.keys() - {"min_score"}:
        raise PermissionDenied(
            "the API key is limited to scopes, so it can configure only min_score"
        )
