"""Fixed limits on input. Each is checked before the memory for it is allocated."""

MAX_DIM = 1 << 18
# Sums of squares of values up to this magnitude stay finite in float32.
MAX_MAGNITUDE = 1e15
MAX_REQUEST_BYTES = 2 << 30
MAX_ROWS = 1 << 24
MAX_K = 1000
MAX_LABELS = 1 << 20
# One entry, with its key, value and payload, fits a 4 MiB gRPC message.
MAX_PAYLOAD_BYTES = 1 << 20
MAX_IDENTIFIER_LENGTH = 4096
MAX_IDENTIFIER_BITS = 256
MAX_NAME_LENGTH = 255
MAX_REQUEST_ID_LENGTH = 128
MAX_SCAN_PAGE = 10_000
MAX_CHANNELS = 10_000
# In characters of JSON. Metadata is for filtering; long content belongs in the payload.
MAX_METADATA_LENGTH = 1 << 16
MAX_METADATA_FIELDS = 256
MAX_FILTER_LENGTH = 1 << 19
MAX_FILTER_CONDITIONS = 512
MAX_FILTER_DEPTH = 16
# A key with more numeric columns is taken for an embedding or an image, so the CLI and the adapters
# do not expect categories or gaps in it.
MAX_TABLE_COLUMNS = 63
