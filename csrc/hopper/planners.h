/* The planners of Hopper's own loops. They are frozen: they decline every feature that the manifest gains. */
#ifndef FAR_HOPPER_PLANNERS_H
#define FAR_HOPPER_PLANNERS_H

#include "hopper/args.h"
#include "plan/plan.h"

extern const far_planner far_cluster_planner, far_hopper_forward_planner, far_hopper_backward_planner;

/* NULL unless there is one for the dtype and head sizes, and the call allows the GPU's own loops. */
static inline const far_object *far_find_hopper_object(const far_gpu_facts *gpu, far_source source,
                                                       const far_forward_args *args) {
  return args->tiling == 0 ? far_find_object(gpu->family, source, 0, args->dtype, far_larger_head_size(args)) : NULL;
}

#endif
