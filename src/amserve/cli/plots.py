"""The --plot option and figure output. Matplotlib is an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from amserve.api.paths import resolve_user_path
from amserve.cli.flags import create_option


def _parse_plot_path(text: str) -> Path:
    """Validate the path and the dependency before the command starts its work."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"{text} is not a .png, .svg or .pdf file in an existing directory")
    if find_spec("matplotlib") is None:
        raise ValueError("--plot requires matplotlib; install it or amserve's plot extra")
    return path


plot_option = create_option(
    "--plot", "Draw the result to a PNG, SVG or PDF.", type=_parse_plot_path, metavar="FILE"
)


@contextmanager
def write_figure(path: Path, row_count: int, column_count: int) -> Iterator[Any]:
    """Yield a headless Matplotlib figure with a grid of axes, and save it on exit.

    Args:
        path: Output file. Its suffix selects the format.
        row_count: Number of rows of axes.
        column_count: Number of columns of axes.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * column_count, 4 * row_count), dpi=120, layout="constrained")
    figure.subplots(row_count, column_count)
    yield figure
    with resolve_user_path(path) as file:
        figure.savefig(file)
