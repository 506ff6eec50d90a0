/* The vocabulary of vector.h without intrinsics. The compiler maps it to SSE2, NEON or scalar code. */
#ifndef FAR_CPU_VECTOR_PORTABLE_H
#define FAR_CPU_VECTOR_PORTABLE_H

#define TARGET
#define LANES 4
#define PANEL_VECTORS 2

#include "cpu/vector.h"

INLINE vec vec_splat(float value) { return (vec){value, value, value, value}; }
INLINE vec vec_fma(vec a, vec b, vec addend) { return a * b + addend; }
INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
INLINE vec vec_evens(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]}; }
INLINE vec vec_odds(vec a, vec b) { return (vec){a[1], a[3], b[1], b[3]}; }

INLINE ivec bytes_load(const char *source) {
  const uint8_t *bytes = (const uint8_t *)source;
  return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}
INLINE uvec halves_widen(halves bits) { return __builtin_convertvector(bits, uvec); }
INLINE halves halves_narrow(uvec bits) { return __builtin_convertvector(bits, halves); }

/* Adds the four products of each lane's bytes. One product fits in 16 bits. */
INLINE ivec dot_bytes(ivec a, uvec b, ivec addend) {
  typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
  const uvec evens = (uvec)(((shorts)((uvec)a << 8U) >> 8) * (shorts)(b & 0x00ff00ffU));
  const uvec odds = (uvec)(((shorts)a >> 8) * (shorts)(b >> 8U & 0x00ff00ffU));
  return addend + ((ivec)(evens << 16U) >> 16) + ((ivec)evens >> 16) + ((ivec)(odds << 16U) >> 16) + ((ivec)odds >> 16);
}

/* The difference between the exponent biases of fp32 and fp16, in the place of fp32's exponent. */
#define REBIAS ((127U - 15U) << 23U)

/* Neither conversion forms an fp32 denormal, which the kernels' floating-point mode would flush. */
INLINE vec vec_from_fp16(halves bits) {
  const uvec wide = halves_widen(bits), sign = (wide & 0x8000U) << 16U;
  const ivec magnitude = (ivec)(wide & 0x7fffU);
  const uvec normal = ((uvec)magnitude << 13U) + REBIAS + ((uvec)(magnitude >= 0x7c00) & REBIAS);
  const vec denormal = __builtin_convertvector(magnitude, vec) * 0x1p-24F;
  return (vec)(sign | uvec_select(magnitude < 0x400, (uvec)denormal, normal));
}

/* Rounds to nearest even. */
INLINE halves vec_to_fp16(vec values) {
  const vec magnitude = vec_abs(values);
  const uvec bits = (uvec)magnitude, sign = ((uvec)values >> 16U) & 0x8000U;
  const uvec normal = (bits - REBIAS + 0xfffU + ((bits >> 13U) & 1U)) >> 13U;
  const uvec denormal = (uvec)(magnitude + 0.5F) - (uvec)vec_splat(0.5F); /* An ulp of 0.5 is fp16's smallest. */
  const uvec infinite_or_nan = 0x7c00U | ((uvec)((ivec)bits > 0x7f800000) & 0x200U);
  const uvec finite = uvec_select(magnitude < 0x1p-14F, denormal, normal);
  return halves_narrow(sign | uvec_select(magnitude < 0x1p16F, finite, infinite_or_nan));
}

#endif
