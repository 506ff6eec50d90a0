/* Applies the mask to the tiled kernel's scores, which are [key, row]. */
#ifndef FAR_CPU_MASK_TILES_H
#define FAR_CPU_MASK_TILES_H

#include "cpu/mask.h"

_Static_assert(FAR_CPU_KEY_TILE % LANES == 0, "a tile's biases fill whole vectors");

/* ---- A mask that all rows share is read once for each tile ---- */

typedef struct key_biases {
  vec values[FAR_CPU_KEY_TILE / LANES];
  int64_t first_key;
} key_biases;

ROUTINE void stage_key_biases(key_biases *staged, const far_mask *mask, const char *row, far_span tile) {
  for (int64_t v = 0; v * LANES < span_length(tile); v++) {
    staged->values[v] = load_biases(mask, row, (far_span){tile.begin + v * LANES, tile.end});
  }
  staged->first_key = tile.begin;
}

ROUTINE void add_key_biases(panel_line *scores, int64_t width, const key_biases *staged, far_span keys) {
  const float *biases = (const float *)staged->values + (keys.begin - staged->first_key);
  const int64_t count = span_length(keys);
  for (int64_t v = 0; v < width; v++) {
    for (int64_t key = 0; key < count; key++) scores[key][v] = add_biases(scores[key][v], vec_splat(biases[key]));
  }
}

/* ---- Any other is transposed in registers, LANES rows by LANES keys at a time ---- */

INLINE void add_dense_block(panel_line *scores, int64_t v, const char *const *rows, int64_t key, int32_t dtype) {
  vec block[LANES];
  UNROLL for (int i = 0; i < LANES; i++) block[i] = load_dense_biases(rows[i] + key * element_bytes(dtype), dtype);
  vec_transpose(block);
  UNROLL for (int i = 0; i < LANES; i++) scores[i][v] = add_biases(scores[i][v], block[i]);
}

ROUTINE void add_gathered_block(panel_line *scores, int64_t v, const char *const *rows, far_span keys,
                                const far_mask *mask) {
  vec block[LANES];
  for (int i = 0; i < LANES; i++) block[i] = gather_biases(mask, rows[i], keys);
  vec_transpose(block);
  for (int64_t i = 0; i < min_of(span_length(keys), LANES); i++) scores[i][v] = add_biases(scores[i][v], block[i]);
}

/* `rows` holds a mask_row for each lane of `width` vectors. */
ROUTINE void add_row_biases(panel_line *scores, int64_t width, const far_mask *mask, const char *const *rows,
                            far_span keys) {
  for (int64_t v = 0; v < width; v++, rows += LANES) {
    for (far_span left = keys; left.begin < left.end; left.begin += LANES) {
      panel_line *block = scores + (left.begin - keys.begin);
      if (!is_dense(mask, left)) {
        add_gathered_block(block, v, rows, left, mask);
        continue;
      }
      /* A constant dtype keeps the choice out of the inner loop. */
      if (mask->dtype == FAR_BOOL) add_dense_block(block, v, rows, left.begin, FAR_BOOL);
      if (mask->dtype == FAR_FLOAT16) add_dense_block(block, v, rows, left.begin, FAR_FLOAT16);
      if (mask->dtype == FAR_BFLOAT16) add_dense_block(block, v, rows, left.begin, FAR_BFLOAT16);
      if (mask->dtype == FAR_FLOAT32) add_dense_block(block, v, rows, left.begin, FAR_FLOAT32);
    }
  }
}

/* The rows are too many streams for the processor to follow. */
INLINE void prefetch_row_biases(const far_mask *mask, const char *const *rows, int64_t count, far_span keys) {
  if (mask->key_stride != 1) return;
  const int64_t bytes = element_bytes(mask->dtype);
  for (int64_t row = 0; row < count; row++) prefetch_bytes(rows[row] + keys.begin * bytes, span_length(keys) * bytes);
}

#endif
