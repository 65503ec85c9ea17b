"""Cython kernels. They operate on arrays only and rely on their callers to validate shapes.

Unless stated otherwise, array arguments are C-contiguous float32. Each `.pyx` file is compiled once
per instruction set, into a subdirectory named after that variant. Appending the selected
subdirectory to `__path__` resolves `amserve.kernels.<name>` to that build, so code for an
unsupported instruction set is never loaded.
"""

import os
from pathlib import Path

from amserve.kernels.cpu import detect_supported_variants

SUPPORTED_VARIANTS = detect_supported_variants()
VARIANT = os.environ.get("AMSERVE_SIMD") or SUPPORTED_VARIANTS[-1]
if VARIANT not in SUPPORTED_VARIANTS:
    raise ImportError(
        f"AMSERVE_SIMD is {VARIANT!r}, but this CPU supports {', '.join(SUPPORTED_VARIANTS)}"
    )

__path__.append(str(Path(__file__).parent / VARIANT))
