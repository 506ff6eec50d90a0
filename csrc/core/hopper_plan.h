/* The planner for Hopper's own loops. It takes normalised arguments. */
#ifndef FAR_CORE_HOPPER_PLAN_H
#define FAR_CORE_HOPPER_PLAN_H

#include "core/backward_plan.h"
#include "hopper_args.h"

typedef struct far_hopper_pass {
  far_hopper_kernel_args kernel_args; /* But for the tensor maps, which the driver makes from `boxes`. */
  far_tensor_box boxes[FAR_MAP_COUNT];
  int box_count;
  far_entry entry;
  far_grid grid;
} far_hopper_pass;

typedef struct far_hopper_plan {
  far_hopper_pass loop;
  far_variant variant;
  far_grid reset_grid, merge_grid; /* Before and after the loop; either may be empty. */
  size_t workspace_bytes;
} far_hopper_plan;

/* By what far_forward_workspace may depend on; and by everything. */
bool far_may_suit_hopper(const far_family *family, int multiprocessors, const far_forward_args *args);
bool far_suits_hopper(const far_family *family, int multiprocessors, const far_forward_args *args);

void far_plan_hopper(const far_family *family, int multiprocessors, const far_forward_args *args,
                     far_hopper_plan *plan);

/* The deltas are found as in far_backward_plan. */
typedef struct far_hopper_backward_plan {
  far_hopper_pass queries, keys;
  far_variant variant;
} far_hopper_backward_plan;

bool far_suits_hopper_backward(const far_family *family, const far_backward_args *args);
/* `deltas` are the arguments of the kernel that runs first, which is the shared plan's. */
void far_plan_hopper_backward(const far_family *family, int multiprocessors, const far_backward_args *args,
                              const far_backward_kernel_args *deltas, far_hopper_backward_plan *plan);

#endif
