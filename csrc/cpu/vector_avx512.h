/* The vocabulary of vector.h on AVX-512. BF16_PAIRS and BYTE_QUADS add an extension's dot product. */
#ifndef FAR_CPU_VECTOR_AVX512_H
#define FAR_CPU_VECTOR_AVX512_H

#include <immintrin.h>

#if defined(BF16_PAIRS)
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")))
#elif defined(BYTE_QUADS)
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")))
#else
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#endif
#define LANES 16
#define PANEL_VECTORS 4
#define HAS_SCALE_INSTRUCTIONS
#define HAS_MASKED_MEMORY

#include "cpu/vector.h"

#define TO_NEAREST (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)

INLINE vec vec_splat(float value) { return _mm512_set1_ps(value); }
INLINE vec vec_fma(vec a, vec b, vec addend) { return _mm512_fmadd_ps(a, b, addend); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_evens(vec a, vec b) { return _mm512_permutex2var_ps(a, (__m512i)(2 * lane_numbers()), b); }
INLINE vec vec_odds(vec a, vec b) { return _mm512_permutex2var_ps(a, (__m512i)(2 * lane_numbers() + 1), b); }

INLINE ivec bytes_load(const char *source) { return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)source)); }
INLINE uvec halves_widen(halves bits) { return (uvec)_mm512_cvtepu16_epi32((__m256i)bits); }
INLINE halves halves_narrow(uvec bits) { return (halves)_mm512_cvtepi32_epi16((__m512i)bits); }
INLINE vec vec_from_fp16(halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE halves vec_to_fp16(vec values) { return (halves)_mm512_maskz_cvtps_ph(0xffff, values, TO_NEAREST); }

INLINE vec vec_fraction(vec x) { return _mm512_reduce_ps(x, TO_NEAREST); }
INLINE vec vec_scale(vec mantissa, vec x) { return _mm512_scalef_ps(mantissa, x - vec_fraction(x)); }

/* One bit for each 16 bits of memory. */
INLINE uint32_t part_mask(int64_t bytes) { return (uint32_t)((UINT64_C(1) << (uint64_t)(bytes / 2)) - 1); }

INLINE vec vec_load_part(const void *source, int64_t bytes) {
  return (vec)_mm512_maskz_loadu_epi16(part_mask(bytes), source);
}
INLINE void vec_store_part(void *target, vec values, int64_t bytes) {
  _mm512_mask_storeu_epi16(target, part_mask(bytes), (__m512i)values);
}
INLINE halves halves_load_part(const void *source, int64_t bytes) {
  return (halves)_mm256_maskz_loadu_epi16((__mmask16)part_mask(bytes), source);
}
INLINE void halves_store_part(void *target, halves bits, int64_t bytes) {
  _mm256_mask_storeu_epi16(target, (__mmask16)part_mask(bytes), (__m256i)bits);
}

#if defined(BYTE_QUADS)
/* Adds the four products of each lane's bytes. */
INLINE ivec dot_bytes(ivec a, uvec b, ivec addend) {
  return (ivec)_mm512_dpbusd_epi32((__m512i)addend, (__m512i)b, (__m512i)a);
}
#endif

#if defined(BF16_PAIRS)
/* Adds the two products of each lane's pair of bf16 numbers. */
INLINE vec vec_dot_pairs(vec a, vec b, vec addend) { return _mm512_dpbf16_ps(addend, (__m512bh)a, (__m512bh)b); }

/* vec_to_bf16 in one instruction, which flushes denormals. */
INLINE halves vec_round_to_halves(vec values) { return (halves)_mm512_cvtneps_pbh(values); }

/* Rounds to nearest even, and pairs each lane of `first` with the same lane of `second`. */
INLINE vec vec_round_to_pairs(vec first, vec second) {
  const ivec sources = lane_numbers() | ((lane_numbers() + LANES) << 16);
  return (vec)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}
#endif

#endif
