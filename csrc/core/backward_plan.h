/* The planner of the backward pass, on normalised arguments. */
#ifndef FAR_CORE_BACKWARD_PLAN_H
#define FAR_CORE_BACKWARD_PLAN_H

#include "core/grid.h"

typedef struct far_backward_pass {
  far_entry entry;
  far_grid grid; /* Empty if it has no rows. */
  far_backward_kernel_args kernel_args;
} far_backward_pass;

typedef struct far_backward_plan {
  far_variant variant;
  far_backward_pass deltas, queries, keys;
  far_grid merge_grid; /* Empty unless `keys` is split, whose arguments its kernel takes. */
} far_backward_plan;

/* See far_backward_kernel_args. */
far_forward_args far_transposed(const far_backward_args *args);

/* The two loops do about the same work, so the one with fewer tiles has the longer ones. Where they overlap, that one
 * should start first. */
static inline bool far_keys_go_first(uint32_t query_tiles, uint32_t key_tiles) {
  return key_tiles > 0 && key_tiles < query_tiles;
}

far_backward_plan far_plan_backward(const far_family *family, int multiprocessors, const far_backward_args *args);

/* What the deltas' kernel writes, and the partial gradients of any plan of these sizes, whatever the strides and score
 * options. */
size_t far_plan_backward_workspace(const far_family *family, int multiprocessors, const far_backward_args *args);

#endif
