"""Replication and sharding on NATS JetStream, which provides consensus. Needs the extra `nats`.

A shard is one stream, with a subject for each channel. Writes use optimistic concurrency control:
a replica publishes a record together with the sequence of the channel's last message that it has
applied, and the record is valid only if no other message came between them. Each write is therefore
decided once, against a state that every replica reaches.
"""
