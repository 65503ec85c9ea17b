"""A memory of any kind behind the patch encoder, so that a channel's keys are raw images."""

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.arrays import Floats
from amserve.encoders.patches import Patches
from amserve.memories.base import Memory, Options
from amserve.memories.encoded import EncodedMemory
from amserve.storage.validation import STORABLE_RANGE


class ImageMemory(EncodedMemory):
    """Encodes images with the option `encoder`. See `EncodedMemory`."""

    raw_keys_array = "encoder.images"
    raw_key_range = STORABLE_RANGE
    zero_key_detail = "is a blank image, which encodes to zero"
    keys_noun = "images"
    _encoder: Patches

    @classmethod
    def create_encoder(
        cls, options: Options, memory_type: type[Memory]
    ) -> tuple[Patches, dict[str, object]]:
        assert options.encoder is not None
        encoder = Patches(**msgspec.structs.asdict(options.encoder), seed=options.seed)
        if encoder.in_dim != options.key_dim:
            raise InvalidArgument(
                f"an image of shape {encoder.image} needs key_dim={encoder.in_dim}, "
                f"got {options.key_dim}",
                argument="key_dim",
            )
        # `get` and `scan` return the images, so the encoded keys need not be exact.
        return encoder, {"key_storage": "int8"} if hasattr(options, "key_storage") else {}

    def _encode_keys(self, keys: Floats, argument: str, first_row: int) -> Floats:
        return self._encoder(keys)
