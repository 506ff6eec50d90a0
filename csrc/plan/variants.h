/* Which code object of the shared loops serves a dtype and head sizes, and the geometry of its kernels. */
#ifndef FAR_PLAN_VARIANTS_H
#define FAR_PLAN_VARIANTS_H

#include "plan/catalog.h"

/* An alternative tiling has only some of the default's entries. */
far_variant far_forward_variant(const far_family *family, const far_forward_args *args, int64_t tiling);
far_variant far_backward_variant(const far_family *family, const far_forward_args *args, int64_t tiling);

/* For a call that can be sparse. */
far_variant far_sparse_variant(const far_family *family, const far_forward_args *args);

/* For a call that can be 8-bit, on a family that has such kernels. */
far_variant far_int8_variant(const far_family *family, const far_forward_args *args);

#endif
