"""`amserve health`."""

import click

from amserve.api.errors import Unavailable
from amserve.cli.target import Target, server_options
from amserve.transport.retry import ConnectionLost
from amserve.transport.settings import ConnectionSettings

_DEFAULT_TIMEOUT_SECONDS = 3.0


@click.command()
@server_options
def health(target: Target) -> None:
    """Exit with 0 if the server is serving, else with 7. Does not retry or need an API key."""
    settings = ConnectionSettings.from_arguments(target.address, target.settings)
    is_serving = _is_serving_http if settings.scheme else _is_serving_grpc
    for address in settings.addresses:
        if not is_serving(address, settings, settings.timeout or _DEFAULT_TIMEOUT_SECONDS):
            raise Unavailable(f"{address} is not serving")
    click.echo("serving")


def _is_serving_http(address: str, settings: ConnectionSettings, timeout: float) -> bool:
    from amserve.transport.http_endpoint import create_endpoints
    from amserve.transport.http_socket import fetch_status

    try:
        return fetch_status(create_endpoints(settings)[address], "/readyz", timeout) == 200
    except ConnectionLost as error:
        raise Unavailable(*error.args) from None


def _is_serving_grpc(address: str, settings: ConnectionSettings, timeout: float) -> bool:
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from amserve.transport.grpc_channel import create_channel

    with create_channel(address, settings) as connection:
        try:
            response = HealthStub(connection).Check(HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            raise Unavailable(f"{address} is unreachable: {error.details()}") from None
    return bool(response.status == HealthCheckResponse.SERVING)
