"""The client end of the network protocol, and the codecs that it shares with the server.

`factory` selects the `grpc_*` or the `http_*` modules by address. Only the former import gRPC. The
others serve any transport: `settings`, `routing` and `retry` decide where and when a request is
sent; `codecs`, `fields` and `error_codec` convert messages to and from protobuf; `chunking`,
`envelope` and `multiplexer` carry many requests on one stream and do no I/O; `merging` and
`recall_batching` turn concurrent recalls into one request.
"""
