"""The shared estimator constructor. scikit-learn and River both introspect its signature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters:
    """Options of the underlying `elm` channel. None selects the channel's default.

    Args:
        width: Number of hidden units.
        activation: Name of the hidden activation function.
        trainer: "ridge" for ridge regression, or "gradient" for stochastic gradient descent.
        ridge: L2 regularisation strength.
        half_life: Number of rows after which a training row's weight has halved.
        rate: Learning rate of the gradient trainer.
        scaling: Input scaling mode.
        seed: Seed of the hidden layer.
        categorical: Names or indices of numeric features that are categories. Text always is.
    """

    width: int | None = None
    activation: str = "relu"
    trainer: str = "ridge"
    ridge: float | None = None
    half_life: float | None = None
    rate: float | None = None
    scaling: str = "auto"
    seed: int = 0
    categorical: Sequence[Any] | None = None
