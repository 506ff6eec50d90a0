/* The planner for Hopper's own forward loop. It takes normalised arguments with at least one query. */
#ifndef FAR_CORE_HOPPER_PLAN_H
#define FAR_CORE_HOPPER_PLAN_H

#include "core/grid.h"
#include "hopper_args.h"

typedef struct far_hopper_plan {
  far_hopper_kernel_args kernel_args; /* But for the tensor maps, which the driver makes from `boxes`. */
  far_tensor_box boxes[4];            /* Of q, k, v and out. */
  far_variant variant;
  far_entry entry;
  far_grid reset_grid, grid, merge_grid; /* The first and the last may be empty. */
  size_t workspace_bytes;
} far_hopper_plan;

/* By what far_forward_workspace may depend on; and by everything. */
bool far_may_suit_hopper_loop(const far_family *family, const far_forward_args *args);
bool far_suits_hopper_loop(const far_family *family, const far_forward_args *args);

void far_plan_hopper(const far_family *family, int multiprocessors, const far_forward_args *args, far_hopper_plan *plan);

#endif
