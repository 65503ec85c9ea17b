/* float32 SIMD primitives at the build's native width, for GCC and Clang. See simd.pxd. */
#ifndef AMSERVE_SIMD_H
#define AMSERVE_SIMD_H

#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#define MAP_LANES(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a), \
    f(8, a), f(9, a), f(10, a), f(11, a), f(12, a), f(13, a), f(14, a), f(15, a)
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#define MAP_LANES(f, a) f(0, a), f(1, a), f(2, a), f(3, a), f(4, a), f(5, a), f(6, a), f(7, a)
#else
#define LANES 4
#define REGISTERS 16
#define MAP_LANES(f, a) f(0, a), f(1, a), f(2, a), f(3, a)
#endif

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define inlined __attribute__((always_inline)) void
#define FORCE_INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef float vec_unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define LANE_BROADCAST(lane, value) (value)
#define LANE_PARTNER(lane, stride) (((lane) ^ (stride)) % LANES)
#define LANE_SIGN(lane, stride) ((lane) & (stride) ? -1.0f : 1.0f)

FORCE_INLINE vec vload(const float *source) { return *(const vec_unaligned *)source; }
FORCE_INLINE vec vsplat(float value) { return (vec){MAP_LANES(LANE_BROADCAST, value)}; }
FORCE_INLINE vec vabs(vec v) { return (vec)((vec_bits)v & INT32_MAX); }

FORCE_INLINE void vstore(float *target, vec v) {
    *(vec_unaligned *)target = v;
    __asm__(""); /* stops GCC from merging consecutive stores into a memcpy via the stack */
}

FORCE_INLINE vec vselect(vec sign, vec if_clear, vec if_set) {
#if LANES == 16
    return _mm512_mask_blend_ps(_mm512_movepi32_mask((__m512i)sign), if_clear, if_set);
#elif LANES == 8
    return _mm256_blendv_ps(if_clear, if_set, sign);
#else
    vec_bits mask = (vec_bits)sign >> 31;
    return (vec)((mask & (vec_bits)if_set) | (~mask & (vec_bits)if_clear));
#endif
}

FORCE_INLINE vec vmax(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return vselect((vec)(a > b), b, a);
#endif
}

FORCE_INLINE vec vsqrt(vec v) {
#if LANES == 16
    return _mm512_sqrt_ps(v);
#elif LANES == 8
    return _mm256_sqrt_ps(v);
#else
#define LANE_SQRT(lane, v) __builtin_sqrtf(v[lane])
    return (vec){MAP_LANES(LANE_SQRT, v)};
#endif
}

FORCE_INLINE vec vflip_add(vec v, vec signs, vec addend) {
#if LANES == 16
    return _mm512_fmadd_ps(v, signs, addend);
#elif LANES == 8
    return _mm256_fmadd_ps(v, signs, addend);
#else
    return v * signs + addend;
#endif
}

#ifdef __clang__
#define vpartner(v, stride) __builtin_shufflevector(v, v, MAP_LANES(LANE_PARTNER, stride))
#else
#define vpartner(v, stride) __builtin_shuffle(v, (vec_bits){MAP_LANES(LANE_PARTNER, stride)})
#endif

#define vbutterfly(v, stride) vflip_add(v, (vec){MAP_LANES(LANE_SIGN, stride)}, vpartner(v, stride))

#endif
