"""Named channels with their entries, locks, group commit and recovery.

A write is validated, staged, logged, and only then committed. Replay runs the same staging code and
takes the time and the generated ids from the log record, so it reaches the same state.

`Engine` executes requests against a `DatabaseLog`, which decides where channels are stored:
`LocalLog` in a data directory or in memory, and `cluster.replica.Replica` in NATS JetStream.
"""
