/* int16 SIMD primitives at the build's native width. See shorts.pxd. */
#ifndef AMSERVE_SHORTS_H
#define AMSERVE_SHORTS_H

#include "simd.h"

#define SHORTS (2 * LANES)
#define count_trailing_zeros __builtin_ctzll
#define count_bits __builtin_popcount

/* Unsigned, so that overflow wraps. Comparisons interpret the lanes as signed. */
typedef uint16_t shorts __attribute__((vector_size(2 * SHORTS)));
typedef int16_t shorts_signed __attribute__((vector_size(2 * SHORTS)));
typedef uint16_t shorts_unaligned __attribute__((vector_size(2 * SHORTS), aligned(2), may_alias));

FORCE_INLINE void prefetch(const void *address) {
    __builtin_prefetch(address);
    __asm__(""); /* stops GCC from eliminating a loop that only prefetches */
}

FORCE_INLINE shorts sload(const int16_t *source) { return *(const shorts_unaligned *)source; }
FORCE_INLINE void sstore(int16_t *target, shorts v) { *(shorts_unaligned *)target = v; }
FORCE_INLINE shorts ssplat(int value) { return (shorts){0} + (uint16_t)value; }

#if LANES == 16
#define smax(a, b) ((shorts)_mm512_max_epi16((__m512i)(a), (__m512i)(b)))
#define sabs(v) ((shorts)_mm512_abs_epi16((__m512i)(v)))
#define sgreater_mask(a, b) ((uint32_t)_mm512_cmpgt_epi16_mask((__m512i)(a), (__m512i)(b)))
#elif LANES == 8
#define smax(a, b) ((shorts)_mm256_max_epi16((__m256i)(a), (__m256i)(b)))
#define sabs(v) ((shorts)_mm256_abs_epi16((__m256i)(v)))
FORCE_INLINE uint32_t sgreater_mask(shorts a, shorts b) {
    __m256i greater = _mm256_cmpgt_epi16((__m256i)a, (__m256i)b);
    return _mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(greater), _mm256_extracti128_si256(greater, 1)));
}
#elif defined(__SSE2__)
#include <emmintrin.h>
#define smax(a, b) ((shorts)_mm_max_epi16((__m128i)(a), (__m128i)(b)))
FORCE_INLINE shorts sabs(shorts v) { return smax(v, -v); }
FORCE_INLINE uint32_t sgreater_mask(shorts a, shorts b) {
    __m128i greater = _mm_cmpgt_epi16((__m128i)a, (__m128i)b);
    return _mm_movemask_epi8(_mm_packs_epi16(greater, _mm_setzero_si128()));
}
#else
FORCE_INLINE shorts smax(shorts a, shorts b) {
    shorts greater = (shorts)((shorts_signed)a > (shorts_signed)b);
    return (a & greater) | (b & ~greater);
}
FORCE_INLINE shorts sabs(shorts v) { return smax(v, -v); }
FORCE_INLINE uint32_t sgreater_mask(shorts a, shorts b) {
    shorts greater = (shorts)((shorts_signed)a > (shorts_signed)b);
    shorts bits = greater & (shorts){1, 2, 4, 8, 16, 32, 64, 128};
    uint32_t mask = 0;
    for (int lane = 0; lane < SHORTS; lane++) mask += bits[lane];
    return mask;
}
#endif

#if LANES == 16
#define BYTE_OPERATION(name, a, b) ((shorts)_mm512_##name##_epi8((__m512i)(a), (__m512i)(b)))
#elif LANES == 8
#define BYTE_OPERATION(name, a, b) ((shorts)_mm256_##name##_epi8((__m256i)(a), (__m256i)(b)))
#elif defined(__SSE2__)
#define BYTE_OPERATION(name, a, b) ((shorts)_mm_##name##_epi8((__m128i)(a), (__m128i)(b)))
#endif

typedef uint8_t bytes16 __attribute__((vector_size(16)));

#ifdef BYTE_OPERATION
#define interleave_low(a, b) BYTE_OPERATION(unpacklo, a, b)
#define interleave_high(a, b) BYTE_OPERATION(unpackhi, a, b)
#else
FORCE_INLINE shorts interleave_from(shorts a, shorts b, int start) {
#define BYTE_PAIR(i) ((bytes16)a)[start + i], ((bytes16)b)[start + i]
    return (shorts)(bytes16){BYTE_PAIR(0), BYTE_PAIR(1), BYTE_PAIR(2), BYTE_PAIR(3),
                             BYTE_PAIR(4), BYTE_PAIR(5), BYTE_PAIR(6), BYTE_PAIR(7)};
}
#define interleave_low(a, b) interleave_from(a, b, 0)
#define interleave_high(a, b) interleave_from(a, b, 8)
#endif

#if LANES > 4
#define look_up_bytes(table, indices) BYTE_OPERATION(shuffle, table, indices)
#elif defined(__aarch64__)
#include <arm_neon.h>
#define look_up_bytes(table, indices) ((shorts)vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices)))
#else
FORCE_INLINE shorts look_up_bytes(shorts table, shorts indices) {
    bytes16 result;
    for (int i = 0; i < 16; i++) result[i] = ((bytes16)table)[((bytes16)indices)[i]];
    return (shorts)result;
}
#endif

FORCE_INLINE uint32_t mask_greater(const int16_t *values, shorts shift, shorts pivot) {
#if LANES == 8
    __m256i low = _mm256_cmpgt_epi16((__m256i)(sload(values) + shift), (__m256i)pivot);
    __m256i high = _mm256_cmpgt_epi16((__m256i)(sload(values + 16) + shift), (__m256i)pivot);
    return _mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8));
#else
    uint32_t mask = 0;
    for (int i = 0; i < 32; i += SHORTS)
        mask |= sgreater_mask(sload(values + i) + shift, pivot) << i;
    return mask;
#endif
}

FORCE_INLINE uint32_t test_and_set(uint32_t *bitmap, uint32_t index, uint32_t history) {
    uint32_t word = bitmap[index >> 5];
#ifdef __x86_64__
    __asm__("btsl %2, %0; adcl %1, %1" : "+r"(word), "+r"(history) : "r"(index) : "cc");
#else
    history = 2 * history + (word >> (index & 31) & 1);
    word |= 1u << (index & 31);
#endif
    bitmap[index >> 5] = word;
    return history;
}

#if LANES == 8
/* Entry m lists the set bits of m, one in each byte. */
#define BIT_INDEX(m, i) ((uint64_t)((m) >> i & 1) * i << 8 * count_bits((m) & ((1 << i) - 1)))
#define BIT_INDICES(m) BIT_INDEX(m, 1) | BIT_INDEX(m, 2) | BIT_INDEX(m, 3) | BIT_INDEX(m, 4) | \
    BIT_INDEX(m, 5) | BIT_INDEX(m, 6) | BIT_INDEX(m, 7)
#define ROWS_4(m) BIT_INDICES(m), BIT_INDICES(m + 1), BIT_INDICES(m + 2), BIT_INDICES(m + 3)
#define ROWS_16(m) ROWS_4(m), ROWS_4(m + 4), ROWS_4(m + 8), ROWS_4(m + 12)
#define ROWS_64(m) ROWS_16(m), ROWS_16(m + 16), ROWS_16(m + 32), ROWS_16(m + 48)
static const uint64_t set_bit_indices[256] = {ROWS_64(0), ROWS_64(64), ROWS_64(128), ROWS_64(192)};
#endif

FORCE_INLINE int compress_store(uint32_t *target, const uint32_t *source, uint32_t mask) {
#if LANES == 16
    __m512i low = _mm512_loadu_si512(source), high = _mm512_loadu_si512(source + 16);
    _mm512_storeu_si512(target, _mm512_mask_compress_epi32(low, mask, low));
    target += count_bits(mask & 0xFFFF);
    _mm512_storeu_si512(target, _mm512_mask_compress_epi32(high, mask >> 16, high));
    return count_bits(mask);
#elif LANES == 8
    __m256i parts[4];
    for (int i = 0; i < 4; i++) {
        __m128i indices = _mm_loadl_epi64((const __m128i *)(set_bit_indices + (mask >> 8 * i & 255)));
        parts[i] = _mm256_permutevar8x32_epi32(
            _mm256_loadu_si256((const __m256i *)source + i), _mm256_cvtepu8_epi32(indices));
    }
    for (int i = 0; i < 4; i++)
        _mm256_storeu_si256((__m256i *)(target + count_bits(mask & ((1u << 8 * i) - 1))), parts[i]);
    return count_bits(mask);
#else
    int count = 0;
    for (; mask; mask &= mask - 1) target[count++] = source[count_trailing_zeros(mask)];
    return count;
#endif
}

#endif
