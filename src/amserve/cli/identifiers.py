"""The `--scope` options, and checks that the integer 7 is not confused with the text "7"."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import click

from amserve import Channel, InvalidArgument, PermissionDenied
from amserve.api.messages import Identifier
from amserve.cli.datafiles.cells import infer_identifier, to_identifier
from amserve.cli.flags import Decorator, apply_options

_SCOPE_TYPE = "amserve.scope_type"  # a key of the click context's `meta`


def get_scope_type() -> str | None:
    """Return the running command's --scope-type, or None if scopes are inferred."""
    scope_type: str | None = click.get_current_context().meta.get(_SCOPE_TYPE)
    return scope_type


def parse_scope(text: str | None) -> Identifier | None:
    """Return the scope that `text` names under the running command's --scope-type."""
    if not text:
        return text
    try:
        scope_type = get_scope_type()
        return to_identifier(text, "scope", scope_type) if scope_type else infer_identifier(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


scope_type_option = click.option(
    "--scope-type",
    type=click.Choice(["text", "integer"]),
    is_eager=True,
    expose_value=False,
    callback=lambda context, _option, name: context.meta.update({_SCOPE_TYPE: name}),
    help='Type of scopes.  [default: 7 is an integer; 007 and JSON\'s "7" are text]',
)


def create_scope_options(help_text: str) -> Decorator:
    """Return a decorator that adds --scope, passed as `scope`, and --scope-type."""
    option = click.option(
        "--scope", metavar="SCOPE", callback=lambda _, __, text: parse_scope(text), help=help_text
    )
    return lambda command: apply_options(command, [option, scope_type_option])


scope_options = create_scope_options(
    "Scope of the entries, on a kind with scopes.  [default: the column named scope; "
    "for scan and count, every scope]"
)


def create_scope_checker(
    channel: Channel, print_note: Callable[[str], None] | None = None
) -> Callable[[Identifier | None], None]:
    """Return a function that detects a scope that was probably not meant, once for each scope.

    Without --scope-type, it rejects an empty integer scope whose text form has entries. If every
    entry has a scope and none is named, it calls `print_note`.
    """

    @cache
    def check_scope(scope: Identifier | None) -> None:
        is_inferred = isinstance(scope, int) and not get_scope_type()
        with suppress(PermissionDenied):  # an API key may be limited to one of the two forms
            if is_inferred and channel.count(scope=str(scope)) and not channel.count(scope=scope):
                raise _create_mismatch_error("scope", scope)
        if scope is None and print_note and not channel.count() and channel.count(all_scopes=True):
            print_note(f"every entry of {channel.name!r} has a scope; name one with --scope")

    return check_scope


def check_inferred_ids(
    channel: Channel, ids: Sequence[Identifier], scope: Identifier | None
) -> None:
    """Raise InvalidArgument if an integer in `ids` has no entry in `scope`, but its text has."""
    texts = {str(entry_id) for entry_id in ids if isinstance(entry_id, int)}.difference(ids)
    for entry in filter(None, channel.get(sorted(texts), scope=scope) if texts else ()):
        if channel.get(int(entry.id), scope=scope) is None:
            raise _create_mismatch_error("id", int(entry.id))


def _create_mismatch_error(role: str, number: object) -> InvalidArgument:
    return InvalidArgument(
        f"no entry has the integer {role} {number}, but the text {role} '{number}' exists; "
        f"pass --{role}-type text or --{role}-type integer",
        argument=role,
    )
