"""State and logic shared by the synchronous and asynchronous `Channel`."""

from typing import Any

import numpy as np

from amserve.api import inputs, messages
from amserve.api.messages import StoreRequest, TrainRequest, WriteResponse
from amserve.api.scalars import to_flag

DEFAULT_STREAM_WINDOW = 32


class ChannelBase[B]:
    """A reference to a channel on a backend of type `B`.

    Attributes:
        name: Name of the channel.
        position: Log position of the last write that was acknowledged to this object.
    """

    def __init__(self, backend: B, name: str, position: int = 0) -> None:
        self._backend = backend
        self.name = name
        self.position = position

    def _complete_store(
        self, request: StoreRequest, response: WriteResponse, is_single: bool
    ) -> Any:
        self.position = response.position
        ids = list(response.ids or ()) if request.ids is None else request.ids
        return ids[0] if is_single else ids

    def _complete_train(
        self, request: TrainRequest, response: WriteResponse, is_single: bool
    ) -> Any:
        self.position = response.position
        if not request.errors:
            return None
        errors = np.empty(0, np.float32) if response.errors is None else response.errors
        return errors[0] if is_single else errors

    def _complete_write(self, response: WriteResponse) -> WriteResponse:
        self.position = response.position
        return response

    def _build_get_request(self, ids: Any, scope: Any) -> messages.GetRequest:
        id_list = inputs.to_identifiers(ids, "ids")
        return messages.GetRequest(self.name, id_list, inputs.to_scope(scope))

    def _build_selection[R: (messages.ScanRequest, messages.CountRequest)](
        self, request_type: type[R], scope: Any, where: Any, all_scopes: bool
    ) -> R:
        return request_type(
            self.name,
            scope=inputs.to_scope(scope),
            where=inputs.to_filter(where),
            all_scopes=to_flag(all_scopes, "all_scopes"),
        )

    def _build_drop_label_request(self, label: Any) -> messages.DropLabelRequest:
        return messages.DropLabelRequest(self.name, inputs.to_identifier(label, "label"))

    def _build_rename_request(self, old: Any, new: Any) -> messages.RenameLabelRequest:
        labels = inputs.to_identifier(old, "old"), inputs.to_identifier(new, "new")
        return messages.RenameLabelRequest(self.name, *labels)

    def _build_stream_request(self, *arguments: Any) -> tuple[messages.RecallRequest, bool]:
        request, is_single = inputs.build_recall_request(self.name, *arguments)
        request.cues = request.cues.copy()  # the caller's iterator may reuse its buffer
        return request, is_single

    def __repr__(self) -> str:
        return f"<amserve channel {self.name!r}>"
