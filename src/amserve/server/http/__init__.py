"""The HTTP listener: the proto's methods in the Connect protocol, over HTTP/1.1.

`listener` accepts sockets, and `connection` splits their bytes into requests, one at a time.
`request_head` validates and authenticates a request before its body is read. `handler` decodes
the body and passes it to the same `Services` as gRPC.
"""
