/* The CPU back end. */
#ifndef FAR_CPU_CPU_H
#define FAR_CPU_CPU_H

#include "base/sparse.h"

/* Arguments are validated and normalised (see api/validate.h), except for the values in the arrays of lengths, offsets
 * and indices, which these functions check before they write anything. parallel_for may be NULL. On success `kernel`
 * is a static name such as "cpu/forward_avx2_fp16". */

/* There is at least one query. */
far_status far_cpu_forward(const far_forward_args *args, const char **kernel, far_error *error);

/* There is at least one query or one key. */
far_status far_cpu_backward(const far_backward_args *args, const char **kernel, far_error *error);

static inline far_grouping_cost far_cpu_grouping_cost(const far_forward_args *args) {
  (void)args;
  return (far_grouping_cost){.per_token = 120}; /* Measured with AVX2, at both head sizes. */
}

bool far_cpu_int8_pays(const far_forward_args *args);

far_status far_cpu_append(const far_append_args *args, const char **kernel, far_error *error);

#endif
