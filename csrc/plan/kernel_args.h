/* A normalised problem in the form that kernels take. The planner adds the grid's part. */
#ifndef FAR_PLAN_KERNEL_ARGS_H
#define FAR_PLAN_KERNEL_ARGS_H

#include "abi/args.h"
#include "base/problem.h"

far_kernel_tensor far_describe_tensor(const far_tensor *tensor, int32_t dtype);

/* A `plain` kernel keeps raw products as its scores. */
far_forward_kernel_args far_describe_problem(const far_forward_args *args, bool plain);

#endif
