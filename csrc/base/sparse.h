/* When a call that asks for sparse attention gets it. */
#ifndef FAR_BASE_SPARSE_H
#define FAR_BASE_SPARSE_H

#include "base/problem.h"

enum { FAR_FEWEST_SPARSE_KEYS = 4096 }; /* With fewer, the clusters are too coarse. */

/* Whatever the device. */
bool far_can_be_sparse(const far_forward_args *args);

/* What ordering and routing take, in the time of one exact score. */
typedef struct far_grouping_cost {
  double per_token, per_call;
} far_grouping_cost;

bool far_sparse_pays(const far_forward_args *args, far_grouping_cost cost);

#endif
