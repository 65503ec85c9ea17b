"""`elm`: random WHT features and a dense linear readout, for online classification and regression.

    key → scaler → random features → readout (ridge or SGD) → entry correction → scores

`training_state` holds the durable result of training: the state after the last complete block of
rows (`blocks`), and the rows of the incomplete block. Blocks end at fixed row counts, so results do
not depend on batch boundaries. `entries` holds the stored entries. On the first recall after a
write, `model` derives a `predictor` from both, by low-rank updates if possible. It also selects the
ridge and calibrates the probabilities, so neither costs anything while a channel only trains.
"""

from amserve.memories.elm.memory import Elm

__all__ = ["Elm"]
