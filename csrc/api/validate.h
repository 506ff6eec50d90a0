/* Checks of raw arguments. Everything after this layer trusts them. */
#ifndef FAR_API_VALIDATE_H
#define FAR_API_VALIDATE_H

#include "base/problem.h"

/* Copies a caller's struct, which begins with its struct_size, into ours. An older caller's missing fields become zero;
 * a newer caller's extra fields must be zero. `first_size` is the struct's size in the first release. */
far_status far_read_struct(void *ours, size_t our_size, const void *theirs, size_t first_size, const char *name,
                           far_error *error);

/* Copies the problem, checks its sizes and options, and normalises them: causality is folded into window_right, an
 * unlimited side becomes FAR_UNLIMITED_WINDOW, value_head_size is set, softcap is not subnormal, threads is at least
 * 1, and keep is 0 unless far_can_be_sparse(). What is unused, and so unchecked, becomes 0: cache_entries, and the
 * strides of an empty view or of an axis of length 1. `in_chunks` is for GPU kernels that move 16 bytes at a time. */
far_status far_read_problem(far_forward_args *args, const far_forward_args *theirs, bool in_chunks, far_error *error);

/* Whether a normalised problem can have gradients. Its backward pass is planned only after this. */
far_status far_validate_backward_sizes(const far_forward_args *args, far_error *error);

/* For the other passes, on a caller's problem that far_read_problem() has accepted: in it, `keep` is as it was given.
 */
far_status far_refuse_approximations(const far_forward_args *theirs, const char *lacking, far_error *error);

/* These check the pointers and strides of a call on a normalised problem, and normalise its own strides likewise. */
far_status far_validate_forward(const far_forward_args *args, bool in_chunks, far_error *error);
far_status far_validate_backward(far_backward_args *args, bool in_chunks, far_error *error);
far_status far_validate_append(far_append_args *args, far_error *error);

far_status far_check_range(const char *name, int64_t value, int64_t least, int64_t most, far_error *error);
void far_drop_unused_strides(far_tensor *tensor, far_extents extents);

#endif
