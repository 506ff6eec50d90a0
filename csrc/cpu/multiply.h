/* The register-blocked matrix product behind scores and outputs.
 *
 * Its operands are 32-bit words: one fp32 number each, with BF16_PAIRS two bf16 numbers that are neighbours along the
 * summed axis, or with BYTE_QUADS four bytes. Those are signed in `words`, and unsigned in `vectors`. */
#ifndef FAR_CPU_MULTIPLY_H
#define FAR_CPU_MULTIPLY_H

#include "cpu/vector.h"

#if defined(BYTE_QUADS)
#define WORD_ELEMENTS 4
INLINE vec multiply_words(vec a, vec b, vec addend) { return (vec)dot_bytes((ivec)a, (uvec)b, (ivec)addend); }
#elif defined(BF16_PAIRS)
#define WORD_ELEMENTS 2
INLINE vec multiply_words(vec a, vec b, vec addend) { return vec_dot_pairs(a, b, addend); }
INLINE vec add_words(vec a, vec addend) { return vec_dot_pairs(a, (vec)((uvec){0} + 0x3f803f80U), addend); } /* Ones. */
#else
#define WORD_ELEMENTS 1
INLINE vec multiply_words(vec a, vec b, vec addend) { return vec_fma(a, b, addend); }
INLINE vec add_words(vec a, vec addend) { return a + addend; }
#endif

/* A block of PANEL_VECTORS x WIDE_LINES sums fills three quarters of the registers. A block one vector wide needs more
 * lines to hide the latency of its sums. */
#define WIDE_LINES 6
#define NARROW_LINES 12

/* For each line and vector v, with sum = the sum over steps of words[line, step] * vectors[step, v]:
 *   result[line, v] = accumulate ? result[line, v] * factors[v] + sum : sum * factors[v] */
typedef struct product {
  vec *result;
  int64_t result_pitch;
  const float *words;
  int64_t line_pitch, step_pitch;
  const vec *vectors;
  int64_t vector_pitch;
  int64_t lines, steps, width; /* The width counts vectors. There is at least one step. */
  const vec *factors;
  const vec *units; /* With BYTE_QUADS: what a sum counts in, for each vector. */
  bool accumulate;
} product;

INLINE vec value_of_sum(const product *p, vec sum, int64_t v) {
#if defined(BYTE_QUADS)
  return __builtin_convertvector((ivec)sum, vec) * p->units[v];
#else
  return (void)p, (void)v, sum;
#endif
}

/* `lines` and `width` are constants. */
INLINE void multiply_block(const product *p, int64_t first_line, int lines, int64_t first_vector, int width) {
  vec sums[NARROW_LINES][PANEL_VECTORS];
  UNROLL for (int line = 0; line < lines; line++) {
    UNROLL for (int v = 0; v < width; v++) sums[line][v] = vec_splat(0);
  }

  const int64_t line_pitch = p->line_pitch, step_pitch = p->step_pitch, vector_pitch = p->vector_pitch;
  const float *words = p->words + first_line * line_pitch;
  const vec *vectors = p->vectors + first_vector;
  int64_t steps = p->steps;
  do {
    UNROLL for (int line = 0; line < lines; line++) {
      const vec word = vec_splat(words[line * line_pitch]);
      UNROLL for (int v = 0; v < width; v++) sums[line][v] = multiply_words(word, vectors[v], sums[line][v]);
    }
    words += step_pitch;
    vectors += vector_pitch;
  } while (--steps);

  const int64_t result_pitch = p->result_pitch;
  vec *result = p->result + first_line * result_pitch + first_vector;
  const vec *factors = p->factors + first_vector;
  const bool accumulate = p->accumulate;
  UNROLL for (int v = 0; v < width; v++) {
    const vec factor = factors[v];
    UNROLL for (int line = 0; line < lines; line++) {
      vec *target = &result[line * result_pitch + v];
      const vec sum = value_of_sum(p, sums[line][v], first_vector + v);
      *target = accumulate ? vec_fma(*target, factor, sum) : sum * factor;
    }
  }
}

INLINE void multiply_columns(const product *p, int most_lines, int64_t first_vector, int width) {
  int64_t line = 0;
  /* Two blocks of four lines beat one of six and one of two. */
  for (; p->lines - line >= most_lines && p->lines - line != 8; line += most_lines) {
    multiply_block(p, line, most_lines, first_vector, width);
  }
  for (; p->lines - line >= 4; line += 4) multiply_block(p, line, 4, first_vector, width);
  for (; p->lines - line >= 2; line += 2) multiply_block(p, line, 2, first_vector, width);
  if (line < p->lines) multiply_block(p, line, 1, first_vector, width);
}

ROUTINE void multiply(const product *p) {
  int64_t v = 0;
  for (; v + PANEL_VECTORS <= p->width; v += PANEL_VECTORS) multiply_columns(p, WIDE_LINES, v, PANEL_VECTORS);
  for (; v < p->width; v++) multiply_columns(p, NARROW_LINES, v, 1);
}

#endif
