/* The stages that tell a loop which of its steps the masks hide; see kernels/prepare/survey.hip. */
#ifndef FAR_PLAN_SURVEY_H
#define FAR_PLAN_SURVEY_H

#include "plan/plan.h"

typedef struct far_survey {
  const far_gpu_facts *gpu;
  far_variant variant; /* Without an object if the call is not surveyed. */
  far_survey_kernel_args kernel;
  far_workspace workspace;
} far_survey;

/* Adds the stages that read attn_mask, where that pays. `args` is the forward problem, as the loops group its heads.
 * The survey's memory follows the first `taken` bytes of the workspace. */
void far_begin_survey(far_survey *survey, far_plan *plan, const far_gpu_facts *gpu, const far_call *call,
                      const far_forward_args *args, size_t taken);

/* Adds the stage that makes one loop's visits, and tells the loop, whose grid is planned already. */
void far_add_visits(far_survey *survey, far_plan *plan, const far_geometry *geometry, bool is_dkdv,
                    far_forward_kernel_args *loop);

#endif
