/* From the tensors and scalars of a torch op to the structs of the C API. */
#ifndef FAR_PYTHON_ARGUMENTS_H
#define FAR_PYTHON_ARGUMENTS_H

#include "python/torch_shim.h"

/* Every argument that some op has, tensors first. */
/* clang-format off */
#define FAR_TENSOR_SLOTS(X)                                                                                    \
  X(q) X(k) X(v) X(alibi_slopes) X(attn_mask) X(out) X(lse) X(workspace) X(out_remainder) X(lse_remainder)     \
  X(dropout_seed) X(query_offsets) X(key_offsets) X(key_starts) X(key_lengths) X(key_batches) X(block_table)   \
  X(out_gradient) X(lse_gradient) X(q_gradient) X(k_gradient) X(v_gradient)                                    \
  X(new_k) X(new_v) X(rotary_cos) X(rotary_sin) X(rotated_q)
#define FAR_SCALAR_SLOTS(X)                                                                                    \
  X(softmax_scale) X(softcap) X(causal) X(window_left) X(window_right) X(stream) X(threads) X(uncounted)       \
  X(dropout_p) X(most_queries) X(most_keys) X(appended_keys) X(splits) X(rotary_interleaved) X(tiling)
/* clang-format on */

#define FAR_SLOT_ENUMERATOR(name) SLOT_##name,
enum { FAR_TENSOR_SLOTS(FAR_SLOT_ENUMERATOR) FAR_SCALAR_SLOTS(FAR_SLOT_ENUMERATOR) FAR_SLOT_COUNT };
enum { FAR_TENSOR_COUNT = SLOT_softmax_scale }; /* The first scalar. */
extern const char *const far_slot_names[FAR_SLOT_COUNT];

typedef struct far_view {
  void *data;
  int64_t rank, elements;
  int64_t *sizes, *strides;
  int32_t dtype, device_type, device_index;
} far_view;

/* What an op lacks is zero. A tensor without elements counts as absent: `Tensor?` leaks before torch 2.13. */
typedef struct far_op_call {
  torch_value values[FAR_SLOT_COUNT]; /* A tensor's is its handle. */
  far_view views[FAR_TENSOR_COUNT];
} far_op_call;

static inline void *far_as_pointer(torch_value value) {
  return (void *)(uintptr_t)value; /* NOLINT(performance-no-int-to-ptr) */
}

/* Fills `views` from `values`, and refuses a tensor that the sizes of q, k and v would overrun. */
far_status far_read_views(far_op_call *call, far_error *error);

far_forward_args far_forward_args_of(const far_op_call *call);
far_backward_args far_backward_args_of(const far_op_call *call, const far_forward_args *forward);
far_append_args far_append_args_of(const far_op_call *call, const far_forward_args *forward);

#endif
