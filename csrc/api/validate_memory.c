/* The half of validate.h that concerns pointers and strides. */
#include "api/validate.h"
#include "base/error.h"

#define INVALID(...) FAR_FAIL(error, FAR_INVALID_ARGUMENT, __VA_ARGS__)

enum { CHUNK_BYTES = 16 };

/* The most bytes that one axis of a view may span; four such spans still add up within 63 bits. */
#define MAX_AXIS_BYTES (INT64_C(1) << 60)

typedef struct axis {
  const char *name;
  int64_t length, stride, least_stride;
} axis;

/* `axes` ends at one without a name. An empty view may point anywhere. */
static far_status check_view(const char *name, const void *data, const axis *axes, int element_bytes, int alignment,
                             far_error *error) {
  for (const axis *a = axes; a->name; a++) {
    if (a->length == 0) return FAR_OK;
  }
  if (!data || (uintptr_t)data % (unsigned)alignment != 0) {
    return INVALID("%s.data is %p; it must be a non-null multiple of %d", name, data, alignment);
  }
  for (const axis *a = axes; a->name; a++) {
    const int64_t least = a->length > 1 ? a->least_stride : 0;
    const int64_t most = MAX_AXIS_BYTES / element_bytes / a->length;
    if (a->stride < least || a->stride > most || a->stride * element_bytes % alignment != 0) {
      return INVALID("%s.%s_stride is %lld; it must be a multiple of %d from %lld to %lld", name, a->name,
                     (long long)a->stride, alignment / element_bytes, (long long)least, (long long)most);
    }
  }
  return FAR_OK;
}

typedef struct tensor_use {
  const char *name;
  const far_tensor *tensor;
  far_extents extents;
  int64_t written_channels; /* 0 for an input, which may overlap itself. */
} tensor_use;

/* `uses` ends at one without a name. */
static far_status check_tensors(const tensor_use *uses, int32_t dtype, bool in_chunks, far_error *error) {
  const int element_bytes = far_dtype_bytes(dtype);
  for (const tensor_use *use = uses; use->name; use++) {
    const axis axes[] = {
        {"batch", use->extents.batch, use->tensor->batch_stride, use->written_channels},
        {"token", use->extents.tokens, use->tensor->token_stride, use->written_channels},
        {"head", use->extents.heads, use->tensor->head_stride, use->written_channels},
        {0},
    };
    FAR_TRY(
        check_view(use->name, use->tensor->data, axes, element_bytes, in_chunks ? CHUNK_BYTES : element_bytes, error));
  }
  return FAR_OK;
}

static far_status check_aligned(const char *name, const void *pointer, int alignment, far_error *error) {
  if ((uintptr_t)pointer % (unsigned)alignment == 0) return FAR_OK;
  return INVALID("%s is %p; it must be aligned to %d bytes", name, pointer, alignment);
}

static far_status check_word_arrays(const far_forward_args *args, far_error *error) {
#define WORDS(field)    \
  {                     \
    #field, args->field \
  }
  const struct {
    const char *name;
    const void *data;
  } arrays[] = {WORDS(lse),        WORDS(lse_remainder), WORDS(alibi_slopes), WORDS(query_offsets), WORDS(key_offsets),
                WORDS(key_starts), WORDS(key_lengths),   WORDS(key_batches),  WORDS(block_table),   WORDS(sinks)};
#undef WORDS
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) {
    FAR_TRY(check_aligned(arrays[i].name, arrays[i].data, sizeof(int32_t), error));
  }
  return FAR_OK;
}

/* Each of its elements stands for `tokens` queries and as many keys. */
static far_status check_mask_view(const char *name, const far_mask *mask, const far_forward_args *args, int64_t tokens,
                                  far_error *error) {
  if (!mask->data) return FAR_OK;
  const axis axes[] = {
      {"batch", args->batch, mask->batch_stride, 0},
      {"head", args->query_heads, mask->head_stride, 0},
      {"query", (args->query_length + tokens - 1) / tokens, mask->query_stride, 0},
      {"key", (args->key_length + tokens - 1) / tokens, mask->key_stride, 0},
      {0},
  };
  return check_view(name, mask->data, axes, far_dtype_bytes(mask->dtype), far_dtype_bytes(mask->dtype), error);
}

static far_status check_masks(const far_forward_args *args, far_error *error) {
  const far_mask *mask = &args->mask, *blocks = &args->block_mask;
  if (mask->data && mask->dtype != FAR_BOOL && mask->dtype != FAR_FLOAT32 && mask->dtype != args->dtype) {
    return INVALID("mask.dtype is %d; it must be FAR_BOOL, FAR_FLOAT32 or the dtype of q", (int)mask->dtype);
  }
  if (blocks->data && blocks->dtype != FAR_BOOL) {
    return INVALID("block_mask.dtype is %d; it must be FAR_BOOL", (int)blocks->dtype);
  }
  FAR_TRY(check_mask_view("mask", mask, args, 1, error));
  return check_mask_view("block_mask", blocks, args, FAR_MASK_BLOCK, error);
}

far_status far_validate_forward(const far_forward_args *args, bool in_chunks, far_error *error) {
  const far_extents queries = far_query_extents(args), keys = far_key_extents(args);
  const tensor_use uses[] = {
      {"q", &args->q, queries, 0},
      {"k", &args->k, keys, 0},
      {"v", &args->v, keys, 0},
      {"out", &args->out, queries, args->value_head_size},
      {0},
  };
  FAR_TRY(check_tensors(uses, args->dtype, in_chunks, error));
  FAR_TRY(check_masks(args, error));
  FAR_TRY(check_word_arrays(args, error));
  FAR_TRY(check_aligned("workspace", args->workspace, CHUNK_BYTES, error));
  FAR_TRY(check_aligned("dropout_seed", args->dropout_seed, sizeof(uint64_t), error));
  if (args->dropout_p > 0 && !args->dropout_seed) return INVALID("dropout_p is above 0, but dropout_seed is NULL");
  if (args->lse_remainder && !args->lse) return INVALID("lse_remainder is given, but lse is NULL");
  if (args->out_remainder && args->dtype == FAR_FLOAT32) return INVALID("out_remainder is given, but fp32 has none");
  FAR_TRY(check_aligned("out_remainder", args->out_remainder, in_chunks ? CHUNK_BYTES : sizeof(uint16_t), error));
  return far_check_range("alibi_batch_stride", args->alibi_batch_stride, 0, MAX_AXIS_BYTES / args->batch, error);
}

far_status far_validate_backward(far_backward_args *args, bool in_chunks, far_error *error) {
  const far_forward_args *forward = args->forward;
  FAR_TRY(far_validate_forward(forward, in_chunks, error));

  const far_extents queries = far_query_extents(forward), keys = far_key_extents(forward);
  if (!forward->lse && far_rows(queries) > 0) return INVALID("lse is NULL; the backward pass needs it");
  far_drop_unused_strides(&args->out_gradient, queries);
  far_drop_unused_strides(&args->q_gradient, queries);
  far_drop_unused_strides(&args->k_gradient, keys);
  far_drop_unused_strides(&args->v_gradient, keys);
  const tensor_use uses[] = {
      {"out_gradient", &args->out_gradient, queries, 0},
      {"q_gradient", &args->q_gradient, queries, forward->head_size},
      {"k_gradient", &args->k_gradient, keys, forward->head_size},
      {"v_gradient", &args->v_gradient, keys, forward->value_head_size},
      {0},
  };
  FAR_TRY(check_tensors(uses, forward->dtype, in_chunks, error));
  if (forward->sinks && !args->sink_gradients && far_rows(queries) > 0) return INVALID("sinks need sink_gradients");
  FAR_TRY(check_aligned("sink_gradients", args->sink_gradients, sizeof(float), error));
  return check_aligned("lse_gradient", args->lse_gradient, sizeof(float), error);
}

static far_status check_rotary(far_append_args *args, far_error *error) {
  const far_forward_args *forward = args->forward;
  if (!args->rotary_cos || !args->rotary_sin) return INVALID("rotary_cos and rotary_sin go together");
  FAR_TRY(check_aligned("rotary_cos", args->rotary_cos, far_dtype_bytes(forward->dtype), error));
  FAR_TRY(check_aligned("rotary_sin", args->rotary_sin, far_dtype_bytes(forward->dtype), error));
  FAR_TRY(far_check_range("rotary_positions", args->rotary_positions, 1, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("rotary_size", args->rotary_size, 2, forward->head_size, error));
  if (args->rotary_size % 2 != 0) return INVALID("rotary_size is %lld; it must be even", (long long)args->rotary_size);

  const far_extents queries = far_query_extents(forward);
  far_drop_unused_strides(&args->rotated_q, queries);
  const tensor_use uses[] = {
      {"q", &forward->q, queries, 0}, {"rotated_q", &args->rotated_q, queries, forward->head_size}, {0}};
  return check_tensors(uses, forward->dtype, false, error);
}

far_status far_validate_append(far_append_args *args, far_error *error) {
  const far_forward_args *forward = args->forward;
  if (forward->query_offsets) return INVALID("query_offsets is given; only a KV cache can be appended to");
  const far_extents keys = far_key_extents(forward);
  const far_extents appended = {forward->batch, forward->appended_keys, forward->key_heads};
  FAR_TRY(far_check_range("batch * appended_keys * key_heads", far_rows(appended), 0, FAR_MAX_EXTENT, error));
  far_drop_unused_strides(&args->new_k, appended);
  far_drop_unused_strides(&args->new_v, appended);
  const tensor_use uses[] = {
      {"k", &forward->k, keys, forward->head_size},
      {"v", &forward->v, keys, forward->value_head_size},
      {"new_k", &args->new_k, appended, 0},
      {"new_v", &args->new_v, appended, 0},
      {0},
  };
  FAR_TRY(check_tensors(uses, forward->dtype, false, error));
  FAR_TRY(check_word_arrays(forward, error));
  return args->rotary_cos || args->rotary_sin ? check_rotary(args, error) : FAR_OK;
}
