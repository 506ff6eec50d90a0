/* The planner: a pure function from a problem and a device to kernels, grids and workspace. */
#ifndef FAR_CORE_PLAN_H
#define FAR_CORE_PLAN_H

#include "core/grid.h"

typedef struct far_plan {
  far_variant variant;
  far_entry entry;
  far_grid grid;
  far_grid merge_grid; /* Empty unless the keys are split. */
  size_t workspace_bytes;
  far_forward_kernel_args kernel_args;
} far_plan;

/* Both take normalised arguments with at least one query. */
far_plan far_plan_forward(const far_family *family, int multiprocessors, const far_forward_args *args);

/* Enough for any plan of these sizes, whatever the strides and score options. */
size_t far_plan_workspace(const far_family *family, int multiprocessors, const far_forward_args *args);

/* The workspace and the merge kernel of a plan that splits the keys. */
void far_plan_merge(far_plan *plan, const far_forward_args *args);

typedef struct far_append_plan {
  far_variant variant;
  far_grid grid;
  far_append_kernel_args kernel_args;
} far_append_plan;

far_append_plan far_plan_append(const far_append_args *args);

#endif
