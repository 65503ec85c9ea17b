"""The choice of connection by address scheme. Only the chosen transport is imported."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from amserve.api.messages import ListChannelsRequest
from amserve.transport.settings import ConnectionSettings

if TYPE_CHECKING:
    from amserve.transport.grpc_aio_connection import AsyncGrpcConnection
    from amserve.transport.grpc_connection import GrpcConnection
    from amserve.transport.http_aio_connection import AsyncHttpConnection
    from amserve.transport.http_connection import HttpConnection

type Connection = GrpcConnection | HttpConnection
type AsyncConnection = AsyncGrpcConnection | AsyncHttpConnection


def open_connection(address: str | Sequence[str], keywords: dict[str, Any]) -> Connection:
    """Return a verified blocking connection for the arguments of `amserve.connect`."""
    settings = ConnectionSettings.from_arguments(address, keywords)
    if settings.scheme:
        from amserve.transport.http_connection import HttpConnection

        return HttpConnection(settings)
    _check_grpc_installed(settings)
    from amserve.transport.grpc_connection import GrpcConnection

    return GrpcConnection(settings)


async def open_async_connection(
    address: str | Sequence[str], keywords: dict[str, Any]
) -> AsyncConnection:
    """Return a verified asyncio connection for the arguments of `amserve.connect`."""
    settings = ConnectionSettings.from_arguments(address, keywords)
    connection: AsyncConnection
    if settings.scheme:
        from amserve.transport.http_aio_connection import AsyncHttpConnection

        connection = AsyncHttpConnection(settings)
    else:
        _check_grpc_installed(settings)
        from amserve.transport.grpc_aio_connection import AsyncGrpcConnection

        connection = AsyncGrpcConnection(settings)
    try:
        await connection.execute(ListChannelsRequest(""))
    except BaseException:
        await connection.close()
        raise
    return connection


def _check_grpc_installed(settings: ConnectionSettings) -> None:
    if find_spec("grpc") is None:
        raise ModuleNotFoundError(
            f"{settings.addresses[0]} is a gRPC address, which needs grpcio; run "
            "`pip install 'amserve-client[grpc]'`, or connect to the server's http:// address",
            name="grpc",
        )
