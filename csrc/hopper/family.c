#include "hopper/planners.h"
#include "hopper/shared_tiles.h"

static const far_planner *const planners[] = {&far_cluster_planner, &far_hopper_forward_planner,
                                              &far_hopper_backward_planner};

const far_family far_hopper_family = {
    FAR_NVIDIA_FACTS,
    .builds = FAR_HOPPER_BUILDS,
    .wide_tiles = far_hopper_wide_tiles,
    .backward_tiles = far_hopper_backward_tiles,
    .own_planners = planners,
    .own_planner_count = sizeof planners / sizeof(const far_planner *),
    .has_dependent_launch = true,
    .matrix_gflops = 1000,
    .vector_gflops = 120,
};
