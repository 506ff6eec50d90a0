/* Reads the caller's mask as fp32 biases, a vector of keys at a time. False reads as HIDDEN_SCORE and True as 0. */
#ifndef FAR_CPU_MASK_H
#define FAR_CPU_MASK_H

#include "cpu/scores.h"
#include "cpu/tensors.h"

/* The mask's element for a query and key 0. */
INLINE const char *mask_row(const far_mask *mask, token_place place) {
  if (!mask->data) return NULL;
  const int64_t offset =
      place.batch * mask->batch_stride + place.head * mask->head_stride + place.token * mask->query_stride;
  return (const char *)mask->data + offset * element_bytes(mask->dtype);
}

/* The block mask's element for a query and the first block of keys. */
INLINE const char *block_mask_row(const far_mask *blocks, token_place place) {
  place.token /= FAR_MASK_BLOCK;
  return mask_row(blocks, place);
}

INLINE bool shows_key(const far_mask *blocks, const char *row, int64_t key) {
  return row[key / FAR_MASK_BLOCK * blocks->key_stride] != 0;
}

/* LANES neighbouring elements. */
INLINE vec load_dense_biases(const char *first, int32_t dtype) {
  if (dtype != FAR_BOOL) return load_elements(first, dtype, 0, LANES);
  return vec_select(bytes_load(first) == 0, vec_splat(HIDDEN_SCORE), vec_splat(0));
}

ROUTINE vec gather_biases(const far_mask *mask, const char *row, far_span keys) {
  char dense[sizeof(vec)] = {0};
  const int64_t bytes = element_bytes(mask->dtype);
  for (int64_t lane = 0; lane < min_of(span_length(keys), LANES); lane++) {
    const char *element = row + (keys.begin + lane) * mask->key_stride * bytes;
    if (bytes == 1) dense[lane] = *element;
    if (bytes == 2) __builtin_memcpy(dense + 2 * lane, element, 2);
    if (bytes == 4) __builtin_memcpy(dense + 4 * lane, element, 4);
  }
  return load_dense_biases(dense, mask->dtype);
}

INLINE bool is_dense(const far_mask *mask, far_span keys) {
  return mask->key_stride == 1 && keys.end - keys.begin >= LANES;
}

/* A row's biases for the first LANES of `keys`. Lanes past the last key mean nothing. */
INLINE vec load_biases(const far_mask *mask, const char *row, far_span keys) {
  if (!is_dense(mask, keys)) return gather_biases(mask, row, keys);
  return load_dense_biases(row + keys.begin * element_bytes(mask->dtype), mask->dtype);
}

/* A hidden key stays hidden even where its score is NaN or +inf. */
INLINE vec add_biases(vec scores, vec biases) { return vec_select(biases == HIDDEN_SCORE, biases, scores + biases); }

#endif
