"""`amserve demo`."""

import time

import click
import numpy as np

import amserve
from amserve.arrays import Floats

_IMAGE_SIZE = 16
_PASSES = 8
_SHADES = " .:-=+*#%@"


def _create_images() -> dict[str, Floats]:
    y, x = np.mgrid[-1 : 1 : _IMAGE_SIZE * 1j, -1 : 1 : _IMAGE_SIZE * 1j]
    radius = np.hypot(x, y)
    masks = {
        "ring": (radius > 0.55) & (radius < 0.95),
        "cross": (abs(x) < 0.25) | (abs(y) < 0.25),
        "triangle": (abs(x) < (y + 0.9) / 2) & (y < 0.8),
        "diamond": abs(x) + abs(y) < 0.9,
        "saltire": abs(abs(x) - abs(y)) < 0.2,
        "frame": np.maximum(abs(x), abs(y)) > 0.7,
        "bars": np.sin(8 * y) > 0,
        "chequers": np.sin(6 * x) * np.sin(6 * y) > 0,
    }
    return {name: 2 * mask.astype(np.float32).ravel() - 1 for name, mask in masks.items()}


def _print_images(*images: Floats) -> None:
    levels = np.rint((np.clip(images, -1, 1) + 1) / 2 * (len(_SHADES) - 1)).astype(int)
    # Characters are twice as tall as wide, so every other line is skipped.
    for line in levels.reshape(-1, _IMAGE_SIZE, _IMAGE_SIZE).transpose(1, 0, 2)[::2]:
        click.echo("    ".join("".join(_SHADES[level] for level in row) for row in line))


@click.command()
@click.option("--noise", type=click.FloatRange(0, 100), default=1.0, show_default=True,
              help="Standard deviation of the noise; pixels are ±1.")  # fmt: skip
def demo(noise: float) -> None:
    """Store images in memory and recall them from noisy cues."""
    images = _create_images()
    keys = np.array(list(images.values()))
    cues = keys + noise * np.random.default_rng(0).standard_normal(keys.shape, np.float32)
    with amserve.open() as db:
        channel = db.create("pictures", kind="total", key_dim=_IMAGE_SIZE * _IMAGE_SIZE)
        channel.store(keys, ids=list(images))
        start_time = time.perf_counter()
        recalled = channel.recall(cues, passes=_PASSES)
        microseconds = (time.perf_counter() - start_time) / len(cues) * 1e6

    click.echo(f"Stored {len(keys)} pictures in one set of weights. Three of them:\n")
    click.echo(
        "    ".join(title.ljust(_IMAGE_SIZE) for title in ("stored", "noisy cue", "recalled"))
    )
    for row in range(3):
        _print_images(keys[row], cues[row], recalled.values[row])
        click.echo(f"id {recalled.ids[row]!r}, score {recalled.scores[row]:.2f}\n")
    correct_count = sum(id_ == name for id_, name in zip(recalled.ids, images, strict=True))
    cue_error, recall_error = (
        np.linalg.norm(x - keys) / np.linalg.norm(keys) for x in (cues, recalled.values)
    )
    click.echo(f"{correct_count} of {len(keys)} cues found their own picture.")
    click.echo(
        f"{_PASSES} passes reduced the relative error from {cue_error:.2f} to {recall_error:.2f} "
        f"in {microseconds:.0f} µs per cue."
    )
