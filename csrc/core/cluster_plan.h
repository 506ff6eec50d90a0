/* The planner for Hopper's own decoding loop. It takes normalised arguments with at least one query. */
#ifndef FAR_CORE_CLUSTER_PLAN_H
#define FAR_CORE_CLUSTER_PLAN_H

#include "core/plan.h"

/* By what far_forward_workspace may depend on; and by everything. */
bool far_may_suit_clusters(const far_family *family, int multiprocessors, const far_forward_args *args);
bool far_suits_clusters(const far_family *family, int multiprocessors, const far_forward_args *args);

far_plan far_plan_clusters(const far_family *family, int multiprocessors, const far_forward_args *args);

#endif
