"""Structured logging to standard error."""

import logging

import structlog


def configure_logs(log_format: str, level: str) -> None:
    """Install the root handler. `log_format` is "json" (JSON Lines) or "text" (logfmt)."""
    processors = structlog.processors
    renderer = (
        processors.JSONRenderer()
        if log_format == "json"
        else processors.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.stdlib.add_log_level,
                structlog.stdlib.ExtraAdder(),
                processors.TimeStamper("iso"),
                processors.format_exc_info,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                renderer,
            ]
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("amserve").setLevel(level.upper())
