"""I/O fault injection and power-loss simulation through an LD_PRELOAD shim. Linux only."""

import ctypes
import errno
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

_HOOK_TYPE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_char_p] * 2, *[ctypes.c_long] * 2)
_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_CALL_SCRIPT = """
import json, pkgutil, sys
print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
"""


def run_with_shim(function, *arguments):
    """Return `function(*arguments)`, called in a subprocess that preloads disk_shim.c.

    `function` must be module-level, and its arguments and result JSON-serializable.
    """
    with tempfile.TemporaryDirectory() as directory:
        shim, source = f"{directory}/shim.so", Path(__file__).with_name("disk_shim.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
        return run_in_subprocess(function, *arguments, prefix=["env", f"LD_PRELOAD={shim}"])


def run_on_tmpfs(function, size_bytes, *arguments):
    """Like `run_with_shim`, with the path of a private tmpfs of `size_bytes` as first argument."""
    with tempfile.TemporaryDirectory() as directory:
        script = f'mount -t tmpfs -o size={size_bytes} tmpfs "$0" && exec "$@"'
        prefix = [*_UNSHARE, "sh", "-c", script, directory]
        return run_in_subprocess(function, directory, *arguments, prefix=prefix)


def can_mount_tmpfs():
    """Return whether this process may create the mount namespace that `run_on_tmpfs` needs."""
    command = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    return sys.platform == "linux" and not subprocess.run(command, capture_output=True).returncode


def run_in_subprocess(function, *arguments, prefix=()):
    """Return `function(*arguments)`, called in a new interpreter that the command `prefix` runs."""
    qualified_name = f"{function.__module__}:{function.__name__}"
    result = subprocess.run(
        [*prefix, sys.executable, "-c", _CALL_SCRIPT, qualified_name, json.dumps(arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


class SimulatedDisk:
    """Intercepts write, sync, rename and mkdir under the empty `directory` in a `with` block.

    Only a sync makes a file's writes or a directory's entries durable. As on Linux, a failed sync
    marks the dirty pages clean, so a later sync does not persist them. Requires `run_with_shim`.

    Attributes:
        call_count: Number of system calls intercepted.
        failing_calls: Values of `call_count` at which the call fails with EIO.
        failed_operations: Operation name of each call that failed with EIO.
        is_full: Whether calls that allocate blocks fail with ENOSPC.
        capacity_bytes: Total file size beyond which writes fail with ENOSPC, or None. Like a disk
            quota, it does not show in statvfs.
        ignores_syncs: Whether a sync succeeds without making anything durable.
    """

    def __init__(self, directory):
        self.directory = directory.resolve()
        self.call_count = 0
        self.failing_calls = ()
        self.failed_operations = []
        self.is_full = self.ignores_syncs = False
        self.capacity_bytes = None
        self._durable = {}  # inode -> file bytes, or {entry name: (inode, is_directory)}
        self._dirty_ranges = defaultdict(list)
        self._descriptors = {}  # inode -> open descriptor, which prevents inode number reuse
        self._lock = threading.Lock()
        self._hook = _HOOK_TYPE(self._intercept_call)

    def __enter__(self):
        ctypes.CDLL(None).install_hook(bytes(self.directory), self._hook)
        return self

    def __exit__(self, *_):
        ctypes.CDLL(None).install_hook(b"", None)
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def get_durable_tree(self):
        """Return what would survive a power loss, as nested {name: bytes or subtree} dicts."""

        def read_inode(inode, is_directory):
            if not is_directory:
                return self._durable.get(inode, b"")
            entries = self._durable.get(inode, {})
            return {name: read_inode(*entry) for name, entry in entries.items()}

        with self._lock:
            return read_inode(self.directory.stat().st_ino, True)

    def _intercept_call(self, operation, path, offset, size):
        """Return the errno with which the call must fail, or 0 to let it proceed."""
        operation, path = operation.decode(), Path(os.fsdecode(path))
        with self._lock:
            self.call_count += 1
            if self.call_count in self.failing_calls:
                self.failed_operations.append(operation)
                if operation == "sync":
                    self._dirty_ranges.pop(self._pin_inode(path), None)
                return errno.EIO
            extends_file = operation == "write" and offset + size > _get_allocated_bytes(path)
            if self.is_full and (extends_file or operation == "mkdir"):
                return errno.ENOSPC
            if extends_file and self.capacity_bytes is not None:
                growth_bytes = offset + size - path.stat().st_size
                if count_file_bytes(self.directory) + growth_bytes > self.capacity_bytes:
                    return errno.ENOSPC
            if operation == "write":
                self._dirty_ranges[self._pin_inode(path)].append(slice(offset, offset + size))
            elif operation == "sync" and not self.ignores_syncs:
                self._persist_path(path)
        return 0

    def _pin_inode(self, path):
        inode = path.stat().st_ino
        if inode not in self._descriptors:
            self._descriptors[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _persist_path(self, path):
        inode = self._pin_inode(path)
        if path.is_dir():
            self._durable[inode] = entries = {}
            for child in path.iterdir():
                with suppress(FileNotFoundError):  # another thread's temporary file
                    entries[child.name] = (self._pin_inode(child), child.is_dir())
            return
        cached = path.read_bytes()
        durable = bytearray(self._durable.get(inode, b"")[: len(cached)].ljust(len(cached), b"\0"))
        for dirty_range in self._dirty_ranges.pop(inode, ()):
            durable[dirty_range] = cached[dirty_range]
        self._durable[inode] = bytes(durable)


def count_file_bytes(directory):
    """Return the total size of the files under `directory`."""
    byte_count = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # another thread's temporary file
            byte_count += path.stat().st_size if path.is_file() else 0
    return byte_count


def _get_allocated_bytes(path):
    """Return the file's size without the unallocated tail that ftruncate leaves."""
    return min(path.stat().st_size, path.stat().st_blocks * 512)


def write_tree(tree, directory):
    """Create `directory` with the contents of `tree`, a result of `get_durable_tree`."""
    directory.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            write_tree(content, directory / name)
        else:
            (directory / name).write_bytes(content)
