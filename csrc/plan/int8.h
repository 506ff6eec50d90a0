/* What far_int8_planner tells the API, and shares with far_sparse_planner. */
#ifndef FAR_PLAN_INT8_H
#define FAR_PLAN_INT8_H

#include "abi/int8.h"
#include "plan/plan.h"

static inline bool far_has_int8(const far_family *family) { return family->builds[FAR_SOURCE_INT8][0] != 0; }

/* Whether a call that can be 8-bit is estimated to gain by it. */
bool far_int8_pays_on(const far_gpu_facts *gpu, const far_forward_args *args);

/* Adds the stages that quantise, and then the loop, for `kernel` with its problem filled and its grid planned. The loop
 * has so many `keys`. */
void far_add_int8_stages(far_plan *plan, const far_gpu_facts *gpu, const far_variant *variant, far_entry loop,
                         far_grid grid, far_int8_kernel_args *kernel, int64_t keys, far_workspace *workspace);

#endif
