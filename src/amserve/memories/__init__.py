"""The kinds of memory. They handle no ids, files or locks; `base` defines their interface."""

import threading
from functools import cache
from importlib import import_module
from pathlib import Path

from amserve.api.errors import InvalidArgument
from amserve.memories.base import Memory, Options
from amserve.memories.encoded import EncodedMemory
from amserve.memories.images import ImageMemory
from amserve.memories.tabular import TabularMemory

# Lookup arrays that are indexed by slot or by scope code.
_SLOT_LOOKUP_BYTES = 32
# The class name of each kind. Its module has the kind's name, and is imported on first use.
KINDS = {
    "total": "Total",
    "elm": "Elm",
    "chain": "Chain",
    "sparse": "Sparse",
    "switchnet": "SwitchNet",
}
ALIAS_KIND = "alias"  # stored like a channel, but only `set_alias` creates one
_CLASS_NAMES = KINDS | {ALIAS_KIND: "Alias"}
# Kinds import each other's submodules, so concurrent first imports could deadlock in importlib.
_import_lock = threading.RLock()


def get_memory_type(kind: str) -> type[Memory]:
    """Return the class of the kind named `kind`, or raise InvalidArgument."""
    if not isinstance(kind, str) or kind not in _CLASS_NAMES:
        raise InvalidArgument(
            f"unknown kind {kind!r}; the kinds are {', '.join(KINDS)}", argument="kind"
        )
    return _import_memory_type(kind)


@cache
def _import_memory_type(kind: str) -> type[Memory]:
    with _import_lock:
        memory_type: type[Memory] = getattr(import_module(f"{__name__}.{kind}"), _CLASS_NAMES[kind])
    return memory_type


def _get_wrapper_type(options: Options) -> type[EncodedMemory] | None:
    if options.categorical or options.missing == "impute":
        return TabularMemory
    return ImageMemory if options.encoder else None


def create_memory(kind: str, options: Options, scratch_directory: Path | None = None) -> Memory:
    """Return an empty memory, wrapped in its encoder if it has one.

    Args:
        kind: The kind's name.
        options: Validated options of that kind.
        scratch_directory: Where the memory may keep temporary files, or None to use only the heap.
    """
    memory_type = get_memory_type(kind)
    wrapper = _get_wrapper_type(options)
    memory = wrapper(options, memory_type) if wrapper else memory_type(options)
    if scratch_directory is not None:
        memory.set_scratch_directory(scratch_directory)
    return memory


def estimate_free_slot_bytes(kind: str, options: Options) -> int:
    """Return an upper bound on the bytes for each free slot below the highest one in use."""
    memory_type = get_memory_type(kind)
    if memory_type.supports_scopes:
        return _SLOT_LOOKUP_BYTES
    if wrapper := _get_wrapper_type(options):
        _, options = wrapper.resolve_inner_options(options, memory_type)
    return _SLOT_LOOKUP_BYTES + 4 * options.key_dim


def estimate_footprint(kind: str, options: Options) -> tuple[int, int]:
    """Return the fixed bytes and the bytes per entry of `create_memory(kind, options)`.

    Raises:
        InvalidArgument: The encoder is incompatible with the other options.
    """
    if wrapper := _get_wrapper_type(options):
        return wrapper.estimate_total_footprint(options, get_memory_type(kind))
    return get_memory_type(kind).estimate_footprint(options)
