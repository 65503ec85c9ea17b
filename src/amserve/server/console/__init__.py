"""The web console: static files that call the public API from the browser."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}
# No script, style or request may come from elsewhere, and no text may be parsed as HTML.
SECURITY_HEADERS = (
    b"Content-Security-Policy: default-src 'self'; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
    b"X-Content-Type-Options: nosniff\r\nCache-Control: no-cache\r\n"
)


@cache
def load_files() -> dict[str, tuple[str, bytes]]:
    """Return the media type and the content of each file, by URL path."""
    static_files = {
        f"/console/{file.name}": (media_type, file.read_bytes())
        for file in files(__name__).iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
    static_files["/"] = static_files.pop("/console/index.html")
    return static_files
