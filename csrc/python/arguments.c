#include "python/arguments.h"

#include <string.h>

#include "base/error.h"
#include "base/problem.h"

#define INVALID(...) FAR_FAIL(error, FAR_INVALID_ARGUMENT, __VA_ARGS__)
#define VIEW(name) (&call->views[SLOT_##name])
#define VALUE(name) (call->values[SLOT_##name])

#define SLOT_NAME(name) #name,
const char *const far_slot_names[FAR_SLOT_COUNT] = {FAR_TENSOR_SLOTS(SLOT_NAME) FAR_SCALAR_SLOTS(SLOT_NAME)};

/* ---- Checking ---- */

static far_status read_view(torch_tensor *tensor, const char *name, far_view *result, far_error *error) {
  if (far_torch.get_data_ptr(tensor, &result->data) || far_torch.get_dim(tensor, &result->rank) ||
      far_torch.get_sizes(tensor, &result->sizes) || far_torch.get_strides(tensor, &result->strides) ||
      far_torch.get_dtype(tensor, &result->dtype) || far_torch.get_device_type(tensor, &result->device_type) ||
      far_torch.get_device_index(tensor, &result->device_index)) {
    return INVALID("%s must be a dense tensor with storage", name);
  }
  result->elements = 1;
  for (int64_t axis = 0; axis < result->rank; axis++) result->elements *= result->sizes[axis];
  return FAR_OK;
}

static bool is_given(const far_view *tensor) { return tensor->elements > 0; }

/* Whether the view has this dtype and these sizes, and its last `dense_axes` axes are contiguous. */
static bool matches(const far_view *tensor, int32_t dtype, int64_t rank, const int64_t *sizes, int64_t dense_axes) {
  if (tensor->dtype != dtype || tensor->rank != rank) return false;
  int64_t dense_stride = 1;
  for (int64_t axis = rank - 1; axis >= 0; axis--) {
    if (tensor->sizes[axis] != sizes[axis]) return false;
    const bool stride_matters = axis >= rank - dense_axes && sizes[axis] > 1 && is_given(tensor);
    if (stride_matters && tensor->strides[axis] != dense_stride) return false;
    dense_stride *= sizes[axis];
  }
  return true;
}

static int64_t batch_of(const far_op_call *call) {
  return is_given(VIEW(query_offsets)) ? VIEW(query_offsets)->elements - 1 : VIEW(q)->sizes[0];
}

static bool fits(const far_op_call *call, int slot) {
  const far_view *tensor = &call->views[slot];
  const int64_t *q = VIEW(q)->sizes, *k = VIEW(k)->sizes, *v = VIEW(v)->sizes;
  const int64_t batch = batch_of(call), appended = (int64_t)VALUE(appended_keys);
  const int64_t entries = is_given(VIEW(block_table)) || is_given(VIEW(key_batches)) ? k[0] : q[0];
  const int32_t dtype = VIEW(q)->dtype;
#define IS(dtype, dense_axes, ...) \
  matches(tensor, dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__}, dense_axes)
  switch (slot) {
    case SLOT_q:
    case SLOT_q_gradient:
    case SLOT_rotated_q:
      return IS(dtype, 1, q[0], q[1], q[2], q[3]);
    case SLOT_k:
    case SLOT_k_gradient:
      return IS(dtype, 1, entries, k[1], k[2], q[3]);
    case SLOT_v:
    case SLOT_v_gradient:
      return IS(dtype, 1, entries, k[1], k[2], v[3]);
    case SLOT_out:
    case SLOT_out_gradient:
      return IS(dtype, 1, q[0], q[1], q[2], v[3]);
    case SLOT_out_remainder:
      return IS(dtype, 4, q[0], q[2], q[1], v[3]);
    case SLOT_lse:
    case SLOT_lse_remainder:
    case SLOT_lse_gradient:
      return IS(far_torch.dtype_float32(), 3, q[0], q[2], q[1]);
    case SLOT_alibi_slopes:
      return IS(far_torch.dtype_float32(), 1, batch, q[2]);
    case SLOT_attn_mask:
      return IS(tensor->dtype, 0, q[0], q[2], q[1], k[1]);
    case SLOT_workspace:
      return IS(far_torch.dtype_float32(), 1, tensor->elements);
    case SLOT_dropout_seed:
      return IS(far_torch.dtype_int64(), 1, 2);
    case SLOT_query_offsets:
    case SLOT_key_offsets:
      return q[0] == 1 && IS(far_torch.dtype_int32(), 1, batch + 1);
    case SLOT_key_starts:
    case SLOT_key_lengths:
    case SLOT_key_batches:
      return IS(far_torch.dtype_int32(), 1, batch);
    case SLOT_block_table:
      return tensor->rank == 2 && tensor->sizes[1] <= FAR_MAX_EXTENT && k[1] <= FAR_MAX_EXTENT &&
             IS(far_torch.dtype_int32(), 1, batch, tensor->sizes[1]);
    case SLOT_new_k:
      return IS(dtype, 1, q[0], appended, k[2], q[3]);
    case SLOT_new_v:
      return IS(dtype, 1, q[0], appended, k[2], v[3]);
    case SLOT_rotary_cos:
    case SLOT_rotary_sin:
      return VIEW(rotary_cos)->rank == 2 && matches(tensor, dtype, 2, VIEW(rotary_cos)->sizes, 2);
    default:
      return false;
  }
#undef IS
}

/* The Python functions have checked all this with better messages. The raw ops are reachable too, and must be
 * memory-safe. A tensor that is needed but absent becomes a NULL, which the core refuses. */
far_status far_read_views(far_op_call *call, far_error *error) {
  for (int slot = 0; slot < FAR_TENSOR_COUNT; slot++) {
    torch_tensor *tensor = far_as_pointer(call->values[slot]);
    if (tensor) FAR_TRY(read_view(tensor, far_slot_names[slot], &call->views[slot], error));
  }
  const far_view *q = VIEW(q);
  if (q->rank != 4 || VIEW(k)->rank != 4 || VIEW(v)->rank != 4) return INVALID("q, k and v must have 4 dimensions");
  if (VIEW(v)->sizes[3] == 0) return INVALID("v must have at least one channel");
  for (int slot = 0; slot < FAR_TENSOR_COUNT; slot++) {
    const far_view *tensor = &call->views[slot];
    if (!is_given(tensor) && slot > SLOT_v) continue;
    if (!fits(call, slot) || tensor->device_type != q->device_type || tensor->device_index != q->device_index) {
      return INVALID("%s has the wrong shape, strides, dtype or device for this q", far_slot_names[slot]);
    }
  }
  return FAR_OK;
}

/* ---- Converting ---- */

static float as_float(torch_value value) {
  double number;
  memcpy(&number, &value, sizeof number);
  return (float)number;
}

static void *data_of(const far_view *tensor) { return is_given(tensor) ? tensor->data : NULL; }

static far_tensor as_tensor(const far_view *tensor) {
  if (!is_given(tensor)) return (far_tensor){0};
  return (far_tensor){tensor->data, tensor->strides[0], tensor->strides[1], tensor->strides[2]};
}

static int32_t as_dtype(int32_t torch_dtype) {
  if (torch_dtype == far_torch.dtype_float16()) return FAR_FLOAT16;
  if (torch_dtype == far_torch.dtype_bfloat16()) return FAR_BFLOAT16;
  if (torch_dtype == far_torch.dtype_bool()) return FAR_BOOL;
  return torch_dtype == far_torch.dtype_float32() ? FAR_FLOAT32 : -1;
}

static far_mask as_mask(const far_view *mask) {
  if (!is_given(mask)) return (far_mask){0};
  const int64_t *strides = mask->strides;
  return (far_mask){mask->data, strides[0], strides[1], strides[2], strides[3], as_dtype(mask->dtype)};
}

static void run_on_torch_threads(int64_t count, far_range_fn body, void *context) {
  far_torch.parallel_for(0, count, 1, body, context);
}

/* A packed batch arrives as a batch of one, and a paged cache as a batch of pages. */
static void describe_sequences(const far_op_call *call, far_forward_args *args) {
  const far_view *table = VIEW(block_table);
  if (args->query_offsets) {
    args->total_queries = args->query_length;
    args->total_keys = is_given(table) ? 0 : args->key_length;
    args->query_length = (int64_t)VALUE(most_queries);
    args->key_length = (int64_t)VALUE(most_keys);
  }
  if (args->key_batches || is_given(table)) args->cache_entries = VIEW(k)->sizes[0];
  if (is_given(table)) {
    args->block_table = table->data;
    args->block_table_stride = table->strides[0];
    args->page_size = VIEW(k)->sizes[1];
    args->block_table_columns = table->sizes[1];
    if (!args->query_offsets) args->key_length = table->sizes[1] * args->page_size;
  }
}

far_forward_args far_forward_args_of(const far_op_call *call) {
  far_forward_args args = {
      .struct_size = sizeof args,
      .batch = batch_of(call),
      .query_length = VIEW(q)->sizes[1],
      .key_length = VIEW(k)->sizes[1],
      .query_heads = VIEW(q)->sizes[2],
      .key_heads = VIEW(k)->sizes[2],
      .head_size = VIEW(q)->sizes[3],
      .value_head_size = VIEW(v)->sizes[3],
      .dtype = as_dtype(VIEW(q)->dtype),
      .causal = (uint8_t)VALUE(causal),
      .window_left = (int64_t)VALUE(window_left),
      .window_right = (int64_t)VALUE(window_right),
      .softmax_scale = as_float(VALUE(softmax_scale)),
      .softcap = as_float(VALUE(softcap)),
      .alibi_slopes = data_of(VIEW(alibi_slopes)),
      .alibi_batch_stride = is_given(VIEW(alibi_slopes)) ? VIEW(alibi_slopes)->strides[0] : 0,
      .mask = as_mask(VIEW(attn_mask)),
      .q = as_tensor(VIEW(q)),
      .k = as_tensor(VIEW(k)),
      .v = as_tensor(VIEW(v)),
      .out = as_tensor(VIEW(out)),
      .lse = data_of(VIEW(lse)),
      .stream = far_as_pointer(VALUE(stream)),
      .workspace = data_of(VIEW(workspace)),
      .workspace_bytes = (size_t)VIEW(workspace)->elements * sizeof(float),
      .parallel_for = far_torch.parallel_for ? run_on_torch_threads : NULL,
      .threads = (int64_t)VALUE(threads),
      .uncounted = (uint8_t)VALUE(uncounted),
      .splits = (int64_t)VALUE(splits),
      .lse_remainder = data_of(VIEW(lse_remainder)),
      .dropout_p = as_float(VALUE(dropout_p)),
      .dropout_seed = data_of(VIEW(dropout_seed)),
      .query_offsets = data_of(VIEW(query_offsets)),
      .key_offsets = data_of(VIEW(key_offsets)),
      .key_starts = data_of(VIEW(key_starts)),
      .key_lengths = data_of(VIEW(key_lengths)),
      .appended_keys = (int64_t)VALUE(appended_keys),
      .key_batches = data_of(VIEW(key_batches)),
      .tiling = (int64_t)VALUE(tiling),
      .out_remainder = data_of(VIEW(out_remainder)),
  };
  describe_sequences(call, &args);
  return args;
}

far_backward_args far_backward_args_of(const far_op_call *call, const far_forward_args *forward) {
  return (far_backward_args){
      .struct_size = sizeof(far_backward_args),
      .forward = forward,
      .out_gradient = as_tensor(VIEW(out_gradient)),
      .lse_gradient = data_of(VIEW(lse_gradient)),
      .q_gradient = as_tensor(VIEW(q_gradient)),
      .k_gradient = as_tensor(VIEW(k_gradient)),
      .v_gradient = as_tensor(VIEW(v_gradient)),
      .splits = (int64_t)VALUE(splits),
      .has_all_keys = forward->lse_remainder != NULL, /* Only the pass that autograd recorded has one. */
  };
}

far_append_args far_append_args_of(const far_op_call *call, const far_forward_args *forward) {
  const far_view *cosines = VIEW(rotary_cos);
  return (far_append_args){
      .struct_size = sizeof(far_append_args),
      .forward = forward,
      .new_k = as_tensor(VIEW(new_k)),
      .new_v = as_tensor(VIEW(new_v)),
      .rotary_cos = data_of(cosines),
      .rotary_sin = data_of(VIEW(rotary_sin)),
      .rotary_positions = is_given(cosines) ? cosines->sizes[0] : 0,
      .rotary_size = is_given(cosines) ? 2 * cosines->sizes[1] : 0,
      .rotary_interleaved = (uint8_t)VALUE(rotary_interleaved),
      .rotated_q = as_tensor(VIEW(rotated_q)),
  };
}
