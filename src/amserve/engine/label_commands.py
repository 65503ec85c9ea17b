"""Staging of `drop_label` and `rename_label`, for trained labels and those of entries."""

from functools import partial

import numpy as np

from amserve.api.errors import AlreadyExists, InvalidArgument
from amserve.api.messages import DropLabelRequest, Identifier, RenameLabelRequest, WriteResponse
from amserve.arrays import Indices
from amserve.engine.record import LogRecord
from amserve.engine.state import ChannelState, StagedRecord
from amserve.engine.table import EntryRows


def stage_drop_label(
    state: ChannelState, request: DropLabelRequest, record: LogRecord, replay: bool
) -> StagedRecord:
    """Stage the removal of `request.label`, of its entries and of all that it has been trained."""
    assert request.label is not None
    memory, code = state.memory, state.label_encoder.find_code(request.label)
    slots = _find_known_label(state, request.label, record.time)
    planner = state.plan_edit(record, [], replay)
    response = WriteResponse(0, deleted=planner.remove_slots(slots.tolist()))
    staged = state.stage_edit(planner, record, [response], replay)
    if code is not None and memory.is_label_trained(code):
        if planner.removed_slots:  # a memory stages one write at a time
            staged.commits.append(lambda: memory.stage_drop_label(code)())
        else:
            staged.commits.append(memory.stage_drop_label(code))
    staged.commits.append(partial(state.label_encoder.remove_label, request.label))
    staged.removes_entries = True  # the next checkpoint then clears the label from the log
    return staged


def stage_rename_label(
    state: ChannelState, request: RenameLabelRequest, record: LogRecord, replay: bool
) -> StagedRecord:
    """Stage the replacement of `request.label` with `request.new_label`, which keeps its code."""
    label, new_label, encoder = request.label, request.new_label, state.label_encoder
    assert label is not None and new_label is not None
    slots = _find_known_label(state, label, record.time)
    if _is_in_use(state, new_label, _find_slots(state, new_label), record.time):
        raise AlreadyExists(f"the label {new_label!r} is already in use", argument="new_label")
    updates = state.table.read_rows(slots.tolist())._replace(labels=[new_label] * len(slots))
    commits = [state.table.stage_rows([], EntryRows.create_empty(), {}, updates)]
    if encoder.find_code(label) is not None:
        commits.append(partial(encoder.rename_label, label, new_label))
    return StagedRecord(commits, [WriteResponse(0, updated=len(slots))])


def _find_known_label(state: ChannelState, label: Identifier, now: float) -> Indices:
    """Return the slots of the entries with `label`, or raise if it is not in use at `now`."""
    if not _is_in_use(state, label, slots := _find_slots(state, label), now):
        raise InvalidArgument(f"the channel has no label {label!r}", argument="label")
    return slots


def _find_slots(state: ChannelState, label: Identifier) -> Indices:
    # NumPy would strip the trailing NUL characters of a plain string.
    return np.flatnonzero(state.table.columns.labels == np.array(label, object))


def _is_in_use(state: ChannelState, label: Identifier, slots: Indices, now: float) -> bool:
    has_entry = bool((state.table.columns.expires[slots] > now).any())
    return has_entry or state.label_encoder.find_code(label) is not None
