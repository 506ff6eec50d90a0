/* What far_sparse_planner tells the API. */
#ifndef FAR_PLAN_SPARSE_H
#define FAR_PLAN_SPARSE_H

#include "plan/plan.h"

/* Whether a call that can be sparse gains by it, in a workspace no larger than q, k and v. */
bool far_sparse_pays_on(const far_gpu_facts *gpu, const far_forward_args *args);

#endif
