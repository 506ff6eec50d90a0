#include "base/features.h"

#include <stdio.h>

#include "base/error.h"

_Static_assert(sizeof(far_forward_args) == FAR_SIZE_THROUGH(far_forward_args, int8),
               "a new field needs a feature below, or every kernel would ignore it");

static far_features when(bool condition, far_features features) { return condition ? features : 0; }

far_features far_needs(const far_forward_args *args) {
  const far_mask *mask = &args->mask;
  const bool mask_parts_rows = mask->query_stride != 0 || (mask->head_stride != 0 && far_group(args) > 1);
  const bool has_right_side = args->window_right != 0 && args->window_right != FAR_UNLIMITED_WINDOW;
  /* A plain kernel orders raw scores, so its scale must be positive, and stay normal when multiplied by log2(e). */
  const bool has_plain_scale = args->softmax_scale > 1e-30F && args->softmax_scale < 1e30F;
  return when(args->window_right == 0, FAR_NEEDS_CAUSAL) |
         when(args->window_left != FAR_UNLIMITED_WINDOW || has_right_side, FAR_NEEDS_WINDOW) |
         when(!has_plain_scale, FAR_NEEDS_ANY_SCALE) |
         when(mask->data, mask_parts_rows ? FAR_NEEDS_ROW_MASK : FAR_NEEDS_KEY_MASK) |
         when(args->softcap != 0, FAR_NEEDS_SOFTCAP) | when(args->alibi_slopes, FAR_NEEDS_ALIBI) |
         when(args->dropout_p != 0, FAR_NEEDS_DROPOUT) | when(args->query_offsets, FAR_NEEDS_VARLEN) |
         when(args->key_starts || args->key_lengths || args->key_batches, FAR_NEEDS_CACHE) |
         when(args->block_table, FAR_NEEDS_PAGED) | when(args->splits != 0, FAR_NEEDS_SPLITS) |
         when(args->sinks, FAR_NEEDS_SINKS) | when(args->block_mask.data, FAR_NEEDS_BLOCK_MASK) |
         when(args->keep != 0, FAR_NEEDS_SPARSE) | when(args->int8 != FAR_NO_INT8, FAR_NEEDS_INT8);
}

far_status far_refuse_features(const char *target, far_pass pass, far_features needs, far_error *error) {
  static const char *const names[] = {FAR_FEATURE_NAMES};
  static const char *const passes[FAR_PASS_COUNT] = {"forward", "backward", "append"};
  char list[sizeof error->message / 2] = "";
  int length = 0;
  for (size_t bit = 0; bit < sizeof names / sizeof *names; bit++) {
    if (needs >> bit & 1) length += snprintf(list + length, sizeof list - (size_t)length, " %s", names[bit]);
  }
  return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "no %s kernel for %s supports all of:%s", passes[pass], target, list);
}
