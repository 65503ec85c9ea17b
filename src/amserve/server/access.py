"""The addresses that the server may listen on."""

import errno
import ipaddress
import os
import socket
from collections.abc import Sequence

from amserve.api.errors import InvalidArgument, Unavailable
from amserve.server.config import ServerConfig

type Addresses = Sequence[tuple[socket.AddressFamily, str]]


def format_address(host: str, port: int) -> str:
    """Return HOST:PORT, with brackets around an IPv6 `host`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Return the host, without IPv6 brackets, and the port of the HOST:PORT `address`."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgument(f"an address must be HOST:PORT, got {address!r}", argument="address")
    return host.strip("[]"), int(port)


def resolve_listen_addresses(config: ServerConfig, option: str = "listen") -> Addresses:
    """Return the `(family, ip)` pairs of an address, to bind without resolving it again.

    Args:
        config: The server's settings.
        option: The field of `config` that has the address, "listen" or "http".

    Raises:
        InvalidArgument: An address is not loopback, and `config` has no authentication.
        Unavailable: The host name does not resolve.
    """
    host, port = split_address(address := getattr(config, option))
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot listen on {address}: {error}") from None
    addresses = list(dict.fromkeys((family, str(item[0])) for family, *_, item in candidates))
    has_auth = config.has_api_keys or config.tls_client_ca
    if is_exposed(addresses) and not has_auth and not config.allow_anonymous:
        raise InvalidArgument(
            f"{address} is beyond loopback, so any client could read and modify every "
            "channel; set --api-key or --tls-client-ca, or else --allow-anonymous",
            argument=option,
        )
    return addresses


def bind_sockets(address: str, addresses: Addresses) -> tuple[list[socket.socket], str]:
    """Listen on one port at every usable IP, and return the sockets and the bound HOST:PORT.

    Args:
        address: HOST:PORT. Port 0 selects a free port.
        addresses: The `(family, ip)` pairs of its host.

    Raises:
        Unavailable: The port is in use, or no IP is usable.
    """
    host, port = split_address(address)
    sockets: list[socket.socket] = []
    for family, ip in addresses:
        # As in gRPC, "::" also accepts IPv4.
        is_dual_stack = ip == "::" and socket.has_dualstack_ipv6()
        try:
            sockets.append(
                socket.create_server(
                    (ip, port),
                    family=family,
                    backlog=socket.SOMAXCONN,
                    dualstack_ipv6=is_dual_stack,
                )
            )
            port = sockets[0].getsockname()[1]
        except OSError as error:
            # "localhost" may resolve to an IPv6 address on a machine without IPv6.
            is_last_option = not sockets and (family, ip) == addresses[-1]
            if error.errno == errno.EADDRINUSE or is_last_option:
                for bound_socket in sockets:
                    bound_socket.close()
                cause = os.strerror(error.errno or 0)
                raise Unavailable(f"cannot listen on {address}: {cause}") from None
    return sockets, format_address(host, port)


def is_exposed(addresses: Addresses) -> bool:
    """Return whether any `(family, ip)` in `addresses` is not a loopback address."""
    return not all(ipaddress.ip_address(ip).is_loopback for _, ip in addresses)
