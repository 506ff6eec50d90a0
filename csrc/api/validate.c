#include "api/validate.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/features.h"
#include "base/sparse.h"

#define INVALID(...) FAR_FAIL(error, FAR_INVALID_ARGUMENT, __VA_ARGS__)

enum { LARGEST_STRUCT = 4096 };

far_status far_read_struct(void *ours, size_t our_size, const void *theirs, size_t first_size, const char *name,
                           far_error *error) {
  if (!theirs) return INVALID("%s is NULL", name);
  const size_t their_size = *(const size_t *)theirs;
  /* Any other size could end inside a field, and leave half a pointer. */
  if (their_size < first_size || their_size > LARGEST_STRUCT || their_size % sizeof(void *) != 0) {
    return INVALID("%s->struct_size is %llu; it must be the struct's sizeof, here %llu", name,
                   (unsigned long long)their_size, (unsigned long long)our_size);
  }
  for (size_t i = our_size; i < their_size; i++) {
    if (((const char *)theirs)[i]) return INVALID("%s sets a field that this version of the library lacks", name);
  }
  memset(ours, 0, our_size);
  memcpy(ours, theirs, their_size < our_size ? their_size : our_size);
  return FAR_OK;
}

far_status far_check_range(const char *name, int64_t value, int64_t least, int64_t most, far_error *error) {
  if (value >= least && value <= most) return FAR_OK;
  return INVALID("%s is %lld; it must be from %lld to %lld", name, (long long)value, (long long)least, (long long)most);
}

static far_status check_head_size(const char *name, int64_t size, bool in_chunks, far_error *error) {
  FAR_TRY(far_check_range(name, size, 1, FAR_MAX_HEAD_SIZE, error));
  if (!in_chunks || size % FAR_GPU_HEAD_SIZE_STEP == 0) return FAR_OK;
  return INVALID("%s is %lld; on a GPU it must be a multiple of %d", name, (long long)size, FAR_GPU_HEAD_SIZE_STEP);
}

static far_status check_sizes(const far_forward_args *args, bool in_chunks, far_error *error) {
  FAR_TRY(far_check_range("batch", args->batch, 1, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("query_length", args->query_length, 0, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("key_length", args->key_length, 0, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("query_heads", args->query_heads, 1, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("key_heads", args->key_heads, 1, FAR_MAX_EXTENT, error));
  FAR_TRY(check_head_size("head_size", args->head_size, in_chunks, error));
  FAR_TRY(check_head_size("value_head_size", args->value_head_size, in_chunks, error));
  if (args->query_heads % args->key_heads != 0) {
    return INVALID("key_heads is %lld; it must divide query_heads, %lld", (long long)args->key_heads,
                   (long long)args->query_heads);
  }
  FAR_TRY(far_check_range("batch * query_heads", args->batch * args->query_heads, 1, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("total_queries", args->total_queries, 0, FAR_MAX_EXTENT, error));
  FAR_TRY(far_check_range("total_keys", args->total_keys, 0, FAR_MAX_EXTENT, error));
  const char *rows = args->query_offsets ? "query_heads * total_queries" : "batch * query_heads * query_length";
  return far_check_range(rows, far_rows(far_query_extents(args)), 0, 2 * FAR_MAX_EXTENT, error);
}

static far_status check_pages(const far_forward_args *args, far_error *error) {
  if (args->key_starts || args->key_batches) return INVALID("a block_table excludes key_starts and key_batches");
  if (args->page_size < FAR_PAGE_SIZE_STEP || args->page_size > FAR_MAX_EXTENT ||
      args->page_size % FAR_PAGE_SIZE_STEP != 0) {
    return INVALID("page_size is %lld; it must be a multiple of %d, up to %lld", (long long)args->page_size,
                   FAR_PAGE_SIZE_STEP, (long long)FAR_MAX_EXTENT);
  }
  FAR_TRY(far_check_range("with a block_table, head_size", args->head_size, 1, FAR_MAX_PAGED_HEAD_SIZE, error));
  FAR_TRY(
      far_check_range("with a block_table, value_head_size", args->value_head_size, 1, FAR_MAX_PAGED_HEAD_SIZE, error));
  FAR_TRY(far_check_range("block_table_columns", args->block_table_columns, 0, FAR_MAX_EXTENT, error));
  return far_check_range("block_table_stride", args->block_table_stride, 0, FAR_MAX_EXTENT, error);
}

static far_status check_sequences(const far_forward_args *args, far_error *error) {
  if (!args->query_offsets != !args->key_offsets) return INVALID("query_offsets and key_offsets go together");
  if (args->query_offsets && (args->key_starts || args->key_lengths || args->key_batches || args->appended_keys)) {
    return INVALID("query_offsets excludes key_starts, key_lengths, appended_keys and key_batches");
  }
  if ((args->mask.data || args->block_mask.data) &&
      (args->query_offsets || args->key_starts || args->key_lengths || args->key_batches || args->block_table)) {
    return INVALID("a mask excludes query_offsets, key_starts, key_lengths, key_batches and a block_table");
  }
  FAR_TRY(far_check_range("appended_keys", args->appended_keys, 0, args->key_length, error));
  if (args->key_batches || args->block_table) {
    FAR_TRY(far_check_range("cache_entries", args->cache_entries, 1, FAR_MAX_EXTENT, error));
  }
  return args->block_table ? check_pages(args, error) : FAR_OK;
}

static far_status check_options(const far_forward_args *args, far_error *error) {
  if (args->dtype != FAR_FLOAT16 && args->dtype != FAR_BFLOAT16 && args->dtype != FAR_FLOAT32) {
    return INVALID("dtype is %d; it must be FAR_FLOAT16, FAR_BFLOAT16 or FAR_FLOAT32", (int)args->dtype);
  }
  if (!isfinite(args->softmax_scale)) {
    return INVALID("softmax_scale is %g; it must be finite in fp32", (double)args->softmax_scale);
  }
  if (!isfinite(args->softcap) || args->softcap < 0) {
    return INVALID("softcap is %g; it must be 0 (none), or positive and finite in fp32", (double)args->softcap);
  }
  if (args->softcap > 0 && !isfinite(args->softmax_scale / args->softcap)) {
    return INVALID("softcap is %g; softmax_scale / softcap must be finite in fp32", (double)args->softcap);
  }
  if (!(args->dropout_p >= 0 && args->dropout_p < 1)) {
    return INVALID("dropout_p is %g; it must be from 0 to below 1 in fp32", (double)args->dropout_p);
  }
  FAR_TRY(far_check_range("splits", args->splits, 0, INT64_MAX, error));
  FAR_TRY(far_check_range("tiling", args->tiling, FAR_SHARED_LOOP, FAR_TILINGS - 1, error));
  FAR_TRY(far_check_range("window_left", args->window_left, -1, INT64_MAX, error));
  FAR_TRY(far_check_range("window_right", args->window_right, -1, INT64_MAX, error));
  return far_check_range("threads", args->threads, 0, INT16_MAX, error);
}

static far_status check_approximations(const far_forward_args *args, far_error *error) {
  if (!(args->keep >= 0 && args->keep <= 1)) return INVALID("keep is %g; it must be from 0 to 1", (double)args->keep);
  FAR_TRY(far_check_range("int8", args->int8, FAR_NO_INT8, FAR_INT8_ALWAYS, error));
  if (args->keep == 0 && args->int8 == FAR_NO_INT8) return FAR_OK;
  const far_mask *mask = &args->mask;
  if (args->keep != 0 && mask->data && (mask->dtype != FAR_BOOL || mask->head_stride != 0 || mask->query_stride != 0)) {
    return INVALID("with keep, a mask must be boolean, and the same for all heads and queries");
  }
  const far_features needs = far_needs(args), asked = needs & (FAR_NEEDS_SPARSE | FAR_NEEDS_INT8);
  const far_features dense = args->keep != 0 ? 0 : FAR_NEEDS_CAUSAL | FAR_NEEDS_ROW_MASK;
  const far_features others = needs & ~(asked | dense | FAR_NEEDS_KEY_MASK | FAR_NEEDS_ANY_SCALE);
  if (others) return far_refuse_features("any device", FAR_FORWARD_PASS, others | asked, error);
  return args->lse_remainder || args->out_remainder ? INVALID("with keep or int8, there are no remainders") : FAR_OK;
}

/* Kernels count the steps of all heads in 32 bits. */
static bool can_be_int8(const far_forward_args *args) {
  return far_larger_head_size(args) <= FAR_MAX_INT8_HEAD_SIZE && args->key_length > 0 &&
         args->batch * args->query_heads * args->key_length <= 64 * FAR_MAX_EXTENT;
}

/* Kernels count the words of far_kernel_visits in 32 bits. Those are fewer than these blocks. */
static far_status check_block_count(const far_forward_args *args, far_error *error) {
  if (!args->block_mask.data) return FAR_OK;
  const int64_t heads = (far_masks_vary_with_batch(args) ? args->batch : 1) *
                        (far_masks_vary_with_head(args) ? args->query_heads : far_group(args));
  const int64_t rows = (args->query_length + FAR_MASK_BLOCK - 1) / FAR_MASK_BLOCK;
  const int64_t columns = (args->key_length + FAR_MASK_BLOCK - 1) / FAR_MASK_BLOCK;
  return far_check_range("the number of blocks, over the heads whose masks differ,", heads * rows * columns, 0,
                         4 * FAR_MAX_EXTENT, error);
}

static int64_t normalised_window(int64_t side, int64_t room) {
  return side < 0 || side >= room ? FAR_UNLIMITED_WINDOW : side;
}

void far_drop_unused_strides(far_tensor *tensor, far_extents extents) {
  const bool empty = extents.tokens == 0;
  if (empty || extents.batch == 1) tensor->batch_stride = 0;
  if (empty || extents.tokens == 1) tensor->token_stride = 0;
  if (empty || extents.heads == 1) tensor->head_stride = 0;
}

static void drop_unused_mask_strides(far_mask *mask, const far_forward_args *args, int64_t element_tokens) {
  const bool empty = args->query_length == 0 || args->key_length == 0;
  if (empty || args->batch == 1) mask->batch_stride = 0;
  if (empty || args->query_heads == 1) mask->head_stride = 0;
  if (empty || args->query_length <= element_tokens) mask->query_stride = 0;
  if (empty || args->key_length <= element_tokens) mask->key_stride = 0;
}

far_status far_read_problem(far_forward_args *args, const far_forward_args *theirs, bool in_chunks, far_error *error) {
  FAR_TRY(far_read_struct(args, sizeof *args, theirs, FAR_SIZE_THROUGH(far_forward_args, uncounted), "args", error));
  if (args->value_head_size == 0) args->value_head_size = args->head_size;
  FAR_TRY(check_sizes(args, in_chunks, error));
  FAR_TRY(check_options(args, error));
  FAR_TRY(check_sequences(args, error));

  const int64_t room = far_key_room(args), tokens = far_query_extents(args).tokens;
  if (args->key_length > room) args->key_length = room;
  if (args->query_length > tokens) args->query_length = tokens;
  args->window_left = normalised_window(args->window_left, room);
  /* A varlen sequence must not depend on the others' lengths, so there only a side that reaches no row is dropped. */
  args->window_right = args->causal ? 0 : normalised_window(args->window_right, args->query_offsets ? tokens : room);
  far_drop_unused_strides(&args->q, far_query_extents(args));
  far_drop_unused_strides(&args->out, far_query_extents(args));
  far_drop_unused_strides(&args->k, far_key_extents(args));
  far_drop_unused_strides(&args->v, far_key_extents(args));
  drop_unused_mask_strides(&args->mask, args, 1);
  drop_unused_mask_strides(&args->block_mask, args, FAR_MASK_BLOCK);
  if (args->batch == 1) args->alibi_batch_stride = 0;
  if (!args->key_batches && !args->block_table) args->cache_entries = 0;
  if (args->softcap > 0 && args->softcap < FLT_MIN) args->softcap = FLT_MIN; /* Kernels take its reciprocal. */
  if (args->threads == 0) args->threads = 1;
  FAR_TRY(check_block_count(args, error));
  FAR_TRY(check_approximations(args, error));
  if (args->keep != 0 && !far_can_be_sparse(args)) args->keep = 0;
  if (args->int8 != FAR_NO_INT8 && !can_be_int8(args)) args->int8 = FAR_NO_INT8;
  return FAR_OK;
}

far_status far_validate_backward_sizes(const far_forward_args *args, far_error *error) {
  FAR_TRY(far_check_range("for gradients, head_size", args->head_size, 1, FAR_MAX_BACKWARD_HEAD_SIZE, error));
  FAR_TRY(
      far_check_range("for gradients, value_head_size", args->value_head_size, 1, FAR_MAX_BACKWARD_HEAD_SIZE, error));
  if (args->key_starts || args->key_lengths || args->key_batches || args->block_table) {
    return INVALID("k and v are a KV cache, which has no gradient");
  }
  return far_check_range("for gradients, the rows of k", far_rows(far_key_extents(args)), 0, 2 * FAR_MAX_EXTENT, error);
}

far_status far_refuse_approximations(const far_forward_args *theirs, const char *lacking, far_error *error) {
  if (theirs->struct_size >= FAR_SIZE_THROUGH(far_forward_args, keep) && theirs->keep != 0) {
    return INVALID("keep is %g; sparse attention has no %s", (double)theirs->keep, lacking);
  }
  const bool is_int8 = theirs->struct_size >= FAR_SIZE_THROUGH(far_forward_args, int8) && theirs->int8 != FAR_NO_INT8;
  return is_int8 ? INVALID("int8 is %lld; 8-bit attention has no %s", (long long)theirs->int8, lacking) : FAR_OK;
}
