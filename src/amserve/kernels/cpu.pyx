"""CPU feature detection. Compiled for the baseline instruction set only, and imported first."""

cdef extern from *:
    """
    #ifdef X86_VARIANTS  /* defined by setup.py when it builds the AVX variants */
    #define HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 (HAS("avx2") && HAS("fma"))
    #define HAS_AVX512 (HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl"))
    """
    bint HAS_AVX2
    bint HAS_AVX512


def detect_supported_variants():
    """Return the names of the build variants that this CPU supports, slowest first."""
    supported = {"baseline": True, "avx2": HAS_AVX2, "avx512": HAS_AVX2 and HAS_AVX512}
    return [variant for variant in supported if supported[variant]]
