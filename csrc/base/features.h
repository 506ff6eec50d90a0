/* What a call needs of a kernel or a back end. The manifest names the features, and says who supports which. */
#ifndef FAR_BASE_FEATURES_H
#define FAR_BASE_FEATURES_H

#include "base/problem.h"

typedef uint32_t far_features; /* FAR_NEEDS_* bits. */

/* Those on which the size of a workspace may depend. */
#define FAR_SIZING_FEATURES \
  (FAR_NEEDS_CAUSAL | FAR_NEEDS_WINDOW | FAR_NEEDS_VARLEN | FAR_NEEDS_PAGED | FAR_NEEDS_SPLITS)

/* Of a normalised problem. FAR_NEEDS_LONG_STRIDES depends on the tile, so far_serves adds it. */
far_features far_needs(const far_forward_args *args);

/* Fails with a message that names the features. */
far_status far_refuse_features(const char *target, far_pass pass, far_features needs, far_error *error);

#endif
