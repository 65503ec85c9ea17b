"""File paths that callers pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from amserve.api.errors import InvalidArgument, NotFound, Unavailable

type StrPath = str | PathLike[str]


@contextmanager
def resolve_user_path(path: StrPath, argument: str = "path") -> Iterator[Path]:
    """Yield `path` with symbolic links resolved, and translate any OSError raised in the block.

    Errors name `argument`.

    Raises:
        InvalidArgument: `path` is not a regular file, or permission is denied.
        NotFound: The file or its directory does not exist.
        Unavailable: Any other I/O error.
    """
    if not isinstance(path, str | PathLike):
        message = f"{argument} must be a string or a PathLike, got {type(path).__name__}"
        raise InvalidArgument(message, argument=argument)
    if not (text := str(path)) or "\0" in text:
        raise InvalidArgument(f"{argument} is not a valid path: {text!r:.200}", argument=argument)
    try:
        # A snapshot is renamed onto the path, which would replace a link, a pipe or a device.
        resolved = Path(path).resolve()
        if resolved.exists() and not (resolved.is_file() or resolved.is_dir()):
            raise InvalidArgument(f"{path} is not a regular file", argument=argument)
        yield resolved
    except FileNotFoundError:
        raise NotFound(f"{path}: no such file or directory", argument=argument) from None
    except (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InvalidArgument(f"{path}: {error.strerror}", argument=argument) from None
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{argument}: {error}", argument=argument) from None
    except OSError as error:
        raise Unavailable(f"{path}: {error.strerror or error}") from error
