"""Streaming readers and writers of data files.

`formats.open_table` returns a `Table`, which yields blocks of rows. `columns.select_columns`
assigns roles to its columns, and `batches.read_batches` converts its blocks to channel arguments.
"""
