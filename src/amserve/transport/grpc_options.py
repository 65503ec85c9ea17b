"""gRPC options of the client and the server, together because their keepalives must agree."""

STREAM_METHOD = "/amserve.v1.Data/Stream"
MAX_MESSAGE_BYTES = 32 << 20

type Options = list[tuple[str, int]]


def _build_keepalive_options(timeout_ms: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", timeout_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def get_client_options(can_fail_over: bool) -> Options:
    """Return a client's channel options. With `can_fail_over`, a dead server is detected sooner."""
    timeout_ms = 2000 if can_fail_over else 10_000
    return [
        *_build_keepalive_options(timeout_ms),
        # Despite its name, this is the connect timeout.
        ("grpc.min_reconnect_backoff_ms", timeout_ms),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A restarted pod has a new IP address, and the default re-resolves at most every 30 s.
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # An info response is as large as its create request, and cannot be split into parts.
        ("grpc.max_receive_message_length", 2 * MAX_MESSAGE_BYTES),
        # Otherwise gRPC sends even loopback traffic, including the API key, to $http_proxy.
        ("grpc.enable_http_proxy", 0),
        # RetryState handles retries; gRPC's own would only buffer the sent messages.
        ("grpc.enable_retries", 0),
        # A shared connection would also share its back-off with other clients in this process.
        ("grpc.use_local_subchannel_pool", 1),
    ]


SERVER_OPTIONS = [
    *_build_keepalive_options(20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # On by default, which lets a second server silently share the port.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Above the admission limits, which reject with a reason; gRPC would reset the call instead.
    ("grpc.max_concurrent_streams", 4096),
    ("grpc.server.max_pending_requests", 8192),
    ("grpc.server.max_pending_requests_hard_limit", 8192),
]
