"""Compare `Reservoir` on NARMA-10 with reservoirpy, using three kinds of recurrent matrix.

All get the same hyperparameter grid search on three series, and the same ridge readout. Errors are
measured on held-out series, each with a new reservoir seed.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import reservoirpy
from reservoirpy import mat_gen
from scipy.stats import sem

import amserve
from amserve.arrays import Doubles
from amserve.encoders import Reservoir
from benchmarks.timing import print_table, time_best

UNITS = 1024
STEPS = 7200
TRAIN, TEST = slice(200, 5200), slice(5200, STEPS)
GRID = list(product((0.85, 0.95), (0.02, 0.06), (0.05, 0.2)))  # radius, input, bias
RIDGES = (1e-9, 1e-8, 1e-7, 1e-6, 1e-5)
TUNING_SEEDS, TEST_SEEDS = range(3), range(10, 22)
type Run = Callable[[Doubles], Any]


@cache
def generate_narma10(seed: int) -> tuple[Doubles, Doubles]:
    """Return NARMA-10 inputs and targets (Atiya and Parlos, 2000). Resample if it diverges."""
    rng = np.random.default_rng(seed)
    while True:
        u, y = rng.uniform(0, 0.5, STEPS), np.zeros(STEPS + 1)
        for t in range(9, STEPS):
            feedback = y[t] * (0.3 + 0.05 * y[t - 9 : t + 1].sum())
            y[t + 1] = min(feedback + 1.5 * u[t - 9] * u[t] + 0.1, 10)
        if y.max() < 10:
            return u[:, None], y[1:]


def build_amserve(radius: float, input_scale: float, bias: float, seed: int) -> Run:
    return Reservoir(1, UNITS, radius, input_scale=input_scale, bias=bias, seed=seed)


def build_reservoirpy(radius: float, scale: float, bias: float, seed: int, **matrix: Any) -> Run:
    node = reservoirpy.nodes.Reservoir(
        UNITS,
        sr=radius,
        input_scaling=scale,
        input_connectivity=1.0,
        Win=mat_gen.normal,
        bias=np.random.default_rng(seed).normal(0, bias, UNITS),
        seed=seed,
        **matrix,
    )
    node.initialize(np.zeros((1, 1)))
    return node.run


def compute_nrmse(predicted: Any, targets: Doubles) -> float:
    return float(np.sqrt(np.mean((predicted - targets[TEST]) ** 2)) / targets[TEST].std())


def evaluate_readouts(states: Any, targets: Doubles, *ridges: float) -> list[float]:
    centred = states.astype(np.float64)
    centred -= centred[TRAIN].mean(axis=0)
    mean, train_states = targets[TRAIN].mean(), centred[TRAIN]
    gram, moments = train_states.T @ train_states, train_states.T @ (targets[TRAIN] - mean)
    solutions = (np.linalg.solve(gram + ridge * np.eye(UNITS), moments) for ridge in ridges)
    return [compute_nrmse(centred[TEST] @ weights + mean, targets) for weights in solutions]


def search_grid(build: Callable[..., Run]) -> tuple[tuple[float, ...], float]:
    errors = np.zeros((len(GRID), len(RIDGES)))
    for seed in TUNING_SEEDS:
        inputs, targets = generate_narma10(seed)
        errors += [evaluate_readouts(build(*p, seed)(inputs), targets, *RIDGES) for p in GRID]
    parameters, ridge = np.unravel_index(errors.argmin(), errors.shape)
    return GRID[parameters], RIDGES[ridge]


def evaluate_channel(seed: int) -> float:
    """Return the NRMSE of a default reservoir and `elm` channel on standardised inputs."""
    inputs, targets = generate_narma10(seed)
    keys = Reservoir(1, seed=seed)((inputs - inputs[TRAIN].mean()) / inputs[TRAIN].std())
    with amserve.open() as db:
        channel = db.create("narma", kind="elm", key_dim=UNITS, value_dim=1)
        channel.train(keys[TRAIN], targets[TRAIN])
        return compute_nrmse(channel.recall(keys[TEST]).values[:, 0], targets)


def evaluate_run(run: Run, seed: int, ridge: float) -> float:
    inputs, targets = generate_narma10(seed)
    return evaluate_readouts(run(inputs), targets, ridge)[0]


def main() -> None:
    builders: dict[str, Callable[..., Run]] = {
        "amserve": build_amserve,
        "reservoirpy, 10% dense (its default)": build_reservoirpy,
        "reservoirpy, ring": partial(build_reservoirpy, W=mat_gen.ring),
        "reservoirpy, orthogonal": partial(build_reservoirpy, W=mat_gen.orthogonal),
    }
    rows, errors, calls = [], [], []
    for name, build in builders.items():
        parameters, ridge = search_grid(build)
        errors.append([evaluate_run(build(*parameters, seed), seed, ridge) for seed in TEST_SEEDS])
        gaps = np.subtract(errors[-1], errors[0])
        gap = f"{gaps.mean():+.4f} ± {sem(gaps):.4f}"
        rows.append([name, (*parameters, ridge), f"{np.mean(errors[-1]):.4f}", gap])
        run = build(*parameters, 0)
        calls += [partial(run, generate_narma10(0)[0]), partial(evaluate_run, run, 0, ridge)]
    times = np.reshape(time_best(*calls, seconds=6), (-1, 2)) * [1e6 / STEPS, 1e3]
    print_table(
        f"{UNITS:,} units, {len(TEST_SEEDS)} series; reservoirpy {reservoirpy.__version__}",
        ["Reservoir", "Radius, input, bias, ridge", "NRMSE", "Gap", "µs/step", "With readout, ms"],
        [[*row, *timings] for row, timings in zip(rows, times, strict=True)],
    )
    untuned = np.mean([evaluate_channel(seed) for seed in TEST_SEEDS])
    print(f"Untuned, with an elm channel as the readout: NRMSE {untuned:.3f}")


if __name__ == "__main__":
    main()
