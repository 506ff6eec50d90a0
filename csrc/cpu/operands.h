/* How the tiled and backward kernels put q, k, v and probabilities into the words that multiply.h takes.
 *
 * Staged keys are [key, word of the head], and staged values are [word of keys, element of the head]. */
#ifndef FAR_CPU_OPERANDS_H
#define FAR_CPU_OPERANDS_H

#include "cpu/multiply.h"
#include "cpu/tensors.h"

/* The vectors that hold the words of a token. */
INLINE int64_t word_vectors(int64_t size) { return divide_up(size, (int64_t)WORD_ELEMENTS * LANES); }

#if defined(BF16_PAIRS)

/* The v-th vector of a token's words, zero past its end. */
INLINE vec load_words(const char *token, int32_t dtype, int64_t v, int64_t size) {
  const int64_t offset = v * (int64_t)sizeof(vec);
  return vec_load(token + offset, size * element_bytes(dtype) - offset);
}

INLINE vec probability_words(const vec probabilities[WORD_ELEMENTS]) {
  return vec_round_to_pairs(probabilities[0], probabilities[1]);
}

ROUTINE void stage_keys(vec *target, int64_t pitch, token_run keys) {
  for (int64_t key = 0; key < keys.count; key++, target += pitch) {
    const char *token = keys.first + key * keys.stride;
    for (int64_t v = 0; v < word_vectors(keys.head_size); v++) {
      target[v] = load_words(token, FAR_BFLOAT16, v, keys.head_size);
    }
  }
}

/* Stages WORD_ELEMENTS tokens as values. A second token that is NULL reads as zeros. */
INLINE void stage_value_word(vec *target, const char *const *tokens, int32_t dtype, int64_t size) {
  for (int64_t v = 0; v * LANES < size; v++) {
    uvec pairs = (uvec)load_elements(tokens[0], dtype, v * LANES, size) >> 16;
    if (tokens[1]) pairs |= (uvec)load_elements(tokens[1], dtype, v * LANES, size);
    target[v] = (vec)pairs;
  }
}

ROUTINE void stage_values(vec *target, int64_t pitch, token_run values) {
  for (int64_t key = 0; key < values.count; key += 2, target += pitch) {
    const char *token = values.first + key * values.stride;
    const char *tokens[] = {token, key + 1 < values.count ? token + values.stride : NULL};
    stage_value_word(target, tokens, FAR_BFLOAT16, values.head_size);
  }
}

/* Writes LANES / WORD_ELEMENTS words, each of neighbouring lanes. */
INLINE void store_lanes_as_words(float *target, vec values) {
  const halves bits = vec_round_to_halves(values);
  __builtin_memcpy(target, &bits, sizeof bits);
}

#elif !defined(BYTE_QUADS) /* See bytes.h. */

INLINE vec load_words(const char *token, int32_t dtype, int64_t v, int64_t size) {
  return load_elements(token, dtype, v * LANES, size);
}
INLINE vec probability_words(const vec probabilities[WORD_ELEMENTS]) { return probabilities[0]; }
ROUTINE void stage_keys(vec *target, int64_t pitch, token_run keys) {
  widen_tokens(target, pitch, keys, tokens_ahead(keys));
}
INLINE void stage_values(vec *target, int64_t pitch, token_run values) { stage_keys(target, pitch, values); }
INLINE void stage_value_word(vec *target, const char *const *tokens, int32_t dtype, int64_t size) {
  widen_tokens(target, 0, (token_run){.first = tokens[0], .count = 1, .head_size = size, .dtype = dtype},
               (token_run){0});
}
INLINE void store_lanes_as_words(float *target, vec values) { __builtin_memcpy(target, &values, sizeof values); }

#endif

#endif
