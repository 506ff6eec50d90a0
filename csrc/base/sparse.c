#include "base/sparse.h"

#include "base/features.h"

bool far_can_be_sparse(const far_forward_args *args) {
  static const int64_t sizes[] = {FAR_SPARSE_HEAD_SIZES};
  bool has_kernels = false;
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) has_kernels |= args->head_size == sizes[i];
  return has_kernels && args->value_head_size == args->head_size && !(far_needs(args) & FAR_NEEDS_ANY_SCALE) &&
         args->key_length >= (args->always_prepares ? 1 : FAR_FEWEST_SPARSE_KEYS) &&
         args->key_length <= FAR_MOST_SPARSE_TOKENS && args->query_length * far_group(args) <= FAR_MOST_SPARSE_TOKENS &&
         far_rows(far_key_extents(args)) <= 2 * FAR_MAX_EXTENT;
}

/* An approximation must save a tenth to be worth its error. */
bool far_sparse_pays(const far_forward_args *args, far_grouping_cost cost) {
  const double heads = (double)(args->batch * args->key_heads);
  const double rows = (double)(args->query_length * far_group(args)), keys = (double)args->key_length;
  const double sparse = ((double)args->keep + 1.0 / FAR_CLUSTER) * rows * keys + cost.per_token * (rows + keys);
  return args->always_prepares || sparse + cost.per_call / heads < 0.9 * rows * keys;
}
