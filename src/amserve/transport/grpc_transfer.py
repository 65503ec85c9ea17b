"""Blocking transfer of snapshot files, each on a dedicated gRPC channel."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from amserve.api.messages import Request, RestoreRequest, SnapshotRequest, WriteResponse
from amserve.runtime.files import replace_atomically
from amserve.transport.chunking import PART_BYTES
from amserve.transport.codecs import to_proto
from amserve.transport.grpc_channel import build_metadata, create_channel
from amserve.transport.grpc_status import classify_rpc_error
from amserve.transport.retry import RetryState, get_remaining_seconds
from amserve.transport.routing import ShardRouter
from amserve.v1 import amserve_pb2 as pb
from amserve.v1.amserve_pb2_grpc import AdminStub


def download_snapshot(
    router: ShardRouter, name: str, path: Path, include_training_rows: bool
) -> None:
    """Write the channel `name`, from the server that `router` selects, atomically to `path`."""
    request = SnapshotRequest(name, include_training_rows)

    def download_file(stub: Any, **options: Any) -> None:
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for chunk in stub.Snapshot(to_proto(request), **options):
                file.write(chunk.data)

    _run_with_retries(router, request, download_file)


def upload_snapshot(router: ShardRouter, request: RestoreRequest, path: Path) -> WriteResponse:
    """Send `request` and the file `path` to the server that `router` selects."""

    def upload_file(stub: Any, **options: Any) -> WriteResponse:
        with path.open("rb") as file:

            def generate_messages() -> Iterator[pb.RestoreRequest]:
                yield to_proto(request)
                # If the server rejects the upload early, the file closes while gRPC is reading it.
                with suppress(ValueError):
                    while data := file.read(PART_BYTES):
                        yield pb.RestoreRequest(data=data)

            return WriteResponse(stub.Restore(generate_messages(), **options).position)

    return _run_with_retries(router, request, upload_file)


def _run_with_retries[T](router: ShardRouter, request: Request, transfer: Callable[..., T]) -> T:
    retry, metadata = RetryState(request, router), build_metadata(router.settings)
    while True:
        with create_channel(retry.address, router.settings) as channel:
            stub = AdminStub(channel)  # type: ignore[no-untyped-call]
            timeout = get_remaining_seconds(retry.deadline)
            try:
                return retry.record_success(transfer(stub, metadata=metadata, timeout=timeout))
            except grpc.RpcError as rpc_error:
                error = classify_rpc_error(rpc_error, retry.address, is_multiplexed=False)
        time.sleep(retry.prepare_retry(error))
