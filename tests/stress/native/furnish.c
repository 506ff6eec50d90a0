/* A caller's part of the contract: memory for whatever its structs describe. Sizes are doubles, which do not overflow.
 */
#include <string.h>
#include <sys/mman.h>

#include "stress.h"

enum { MOST_BYTES = 4 << 20, MOST_ROW_KEY_PAIRS = 4 << 20, MOST_LISTED = 4096, NAN_BYTE = 0xff };

static bool too_large;

/* Keeps the pointer's misalignment. */
static void *provide(const void *wanted, double bytes) {
  if (!wanted) return NULL;
  too_large |= bytes > MOST_BYTES;
  const size_t skipped = (uintptr_t)wanted % 16, size = too_large || bytes < 0 ? 0 : (size_t)bytes;
  return (char *)allocate(skipped + size) + skipped;
}

/* Any of the dtypes reads these bytes as numbers below 2 in size. A result starts as NaN. */
static void *provide_numbers(const void *wanted, double bytes, bool written) {
  unsigned char *data = provide(wanted, bytes);
  if (!data || too_large || bytes <= 0) return data;
  const size_t size = (size_t)bytes, drawn = LEAST(size, 254);
  for (size_t i = 0; i < drawn; i++) data[i] = written ? NAN_BYTE : (unsigned char)PICK(0, 0x3b, 0x3e, 0xbd, 0xbf);
  for (size_t done = drawn; done < size; done *= 2) memcpy(data + done, data, LEAST(done, size - done));
  return data;
}

/* 0 for a view that is empty, or that the library must refuse. */
static double span(const int64_t lengths[4], const int64_t strides[4]) {
  double elements = 1;
  for (int i = 0; i < 4; i++) {
    if (lengths[i] <= 0 || (lengths[i] > 1 && strides[i] < 0)) return 0;
    elements += (double)(lengths[i] - 1) * (double)strides[i];
  }
  return elements;
}

static void provide_tensor(far_tensor *tensor, far_extents extents, int64_t channels, int32_t dtype, bool written) {
  const double elements = span((int64_t[]){extents.batch, extents.tokens, extents.heads, channels},
                               (int64_t[]){tensor->batch_stride, tensor->token_stride, tensor->head_stride, 1});
  tensor->data = provide_numbers(tensor->data, elements * far_dtype_bytes(dtype), written);
}

/* ---- Offsets, lengths and indices ---- */

/* Zeros are valid in each of these arrays, and as many as any of them can hold cost no memory. */
static const int32_t *endless_zeros(void) {
  static void *zeros;
  const size_t bytes = (FAR_MAX_EXTENT + 1) * sizeof(int32_t);
  if (!zeros) zeros = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(zeros != MAP_FAILED);
  return zeros;
}

static int64_t as_extent(int64_t value) { return MOST(0, LEAST(value, FAR_MAX_EXTENT)); }

/* Values up to `most`, or up to their `bounds`. With a `step` they ascend by at most that. */
static const int32_t *provide_values(const int32_t *wanted, double count, int64_t most, const int32_t *bounds,
                                     const int64_t *step) {
  if (wanted && count > MOST_LISTED) {
    too_large = true;
    return endless_zeros();
  }
  char *values = provide(wanted, count * sizeof(int32_t));
  int32_t value = 0;
  for (int i = 0; values && !too_large && i < count; i++) {
    int32_t bound = (int32_t)as_extent(most);
    if (bounds) memcpy(&bound, (const char *)bounds + i * sizeof bound, sizeof bound);
    const int64_t drawn = step ? value + magnitude(0, as_extent(*step)) * (i > 0 || one_in(3)) : magnitude(0, bound);
    value = (int32_t)LEAST(drawn, bound);
    memcpy(values + i * sizeof value, &value, sizeof value);
  }
  return (const int32_t *)values;
}

void furnish_sequences(far_forward_args *args) {
  too_large = false;
  const double batch = (double)args->batch;
  const int64_t room = as_extent(args->key_length) - as_extent(args->appended_keys);
  const int64_t last_entry = as_extent(args->cache_entries) - 1;
  args->query_offsets = provide_values(args->query_offsets, batch + 1, args->total_queries, NULL, &args->query_length);
  args->key_offsets = provide_values(args->key_offsets, batch + 1, args->total_keys, NULL, &args->key_length);
  args->key_lengths = provide_values(args->key_lengths, batch, room, NULL, NULL);
  args->key_starts = provide_values(args->key_starts, batch, room, args->key_lengths, NULL);
  args->key_batches = provide_values(args->key_batches, batch, last_entry, NULL, NULL);

  const int64_t page_size = MOST(as_extent(args->page_size), 1);
  const int64_t columns = (as_extent(args->key_length) + page_size - 1) / page_size;
  const double pages = span((int64_t[]){args->batch, columns, 1, 1}, (int64_t[]){args->block_table_stride, 1, 0, 0});
  args->block_table = provide_values(args->block_table, pages, last_entry, NULL, NULL);
}

/* ---- The rest ---- */

/* A pool may cut its range anywhere, and run the parts in any order. */
static void run_in_parts(int64_t count, far_range_fn body, void *context) {
  const int64_t cut = between(0, count);
  body(cut, count, context);
  body(0, cut, context);
}

static double lse_bytes(const far_forward_args *args) {
  const far_extents queries = far_query_extents(args);
  return (double)queries.batch * (double)queries.tokens * (double)queries.heads * sizeof(float);
}

static int64_t value_head_size(const far_forward_args *args) {
  return args->value_head_size ? args->value_head_size : args->head_size;
}

static void furnish_forward(far_forward_args *args) {
  provide_tensor(&args->q, far_query_extents(args), args->head_size, args->dtype, false);
  provide_tensor(&args->k, far_key_extents(args), args->head_size, args->dtype, false);
  provide_tensor(&args->v, far_key_extents(args), value_head_size(args), args->dtype, false);
  provide_tensor(&args->out, far_query_extents(args), value_head_size(args), args->dtype, true);
  args->lse = provide_numbers(args->lse, lse_bytes(args), true);
  args->lse_remainder = provide_numbers(args->lse_remainder, lse_bytes(args), true);
  args->out_remainder = provide_numbers(args->out_remainder, lse_bytes(args) * (double)value_head_size(args) / 2, true);

  far_mask *mask = &args->mask, *blocks = &args->block_mask;
  const int64_t rows = (as_extent(args->query_length) + FAR_MASK_BLOCK - 1) / FAR_MASK_BLOCK;
  const int64_t columns = (as_extent(args->key_length) + FAR_MASK_BLOCK - 1) / FAR_MASK_BLOCK;
  const int64_t strides[] = {blocks->batch_stride, blocks->head_stride, blocks->query_stride, blocks->key_stride};
  blocks->data =
      provide_numbers(blocks->data, span((int64_t[]){args->batch, args->query_heads, rows, columns}, strides), false);
  args->protected_queries = provide_numbers(args->protected_queries, (double)args->query_length, false);
  args->protected_keys = provide_numbers(args->protected_keys, (double)args->key_length, false);
  const double biases = span((int64_t[]){args->batch, args->query_heads, args->query_length, args->key_length},
                             (int64_t[]){mask->batch_stride, mask->head_stride, mask->query_stride, mask->key_stride});
  mask->data = provide_numbers(mask->data, biases * far_dtype_bytes(mask->dtype), false);
  const double slopes =
      span((int64_t[]){args->batch, args->query_heads, 1, 1}, (int64_t[]){args->alibi_batch_stride, 1, 0, 0});
  args->alibi_slopes = provide_numbers(args->alibi_slopes, slopes * sizeof(float), false);
  args->sinks = provide_numbers(args->sinks, (double)args->query_heads * sizeof(float), false);
  args->dropout_seed = provide_numbers(args->dropout_seed, 2 * sizeof(uint64_t), false);
  if (args->parallel_for) args->parallel_for = run_in_parts;
}

static void furnish_backward(far_backward_args *args, const far_forward_args *forward) {
  const far_extents queries = far_query_extents(forward), keys = far_key_extents(forward);
  provide_tensor(&args->out_gradient, queries, value_head_size(forward), forward->dtype, false);
  provide_tensor(&args->q_gradient, queries, forward->head_size, forward->dtype, true);
  provide_tensor(&args->k_gradient, keys, forward->head_size, forward->dtype, true);
  provide_tensor(&args->v_gradient, keys, value_head_size(forward), forward->dtype, true);
  args->lse_gradient = provide_numbers(args->lse_gradient, lse_bytes(forward), false);
  args->sink_gradients = provide_numbers(args->sink_gradients, lse_bytes(forward), true);
}

static void furnish_append(far_append_args *args, const far_forward_args *forward) {
  const far_extents appended = {forward->batch, forward->appended_keys, forward->key_heads};
  provide_tensor(&args->new_k, appended, forward->head_size, forward->dtype, false);
  provide_tensor(&args->new_v, appended, value_head_size(forward), forward->dtype, false);
  provide_tensor(&args->rotated_q, far_query_extents(forward), forward->head_size, forward->dtype, true);
  const double bytes = (double)args->rotary_positions * (double)args->rotary_size / 2 * far_dtype_bytes(forward->dtype);
  args->rotary_cos = provide_numbers(args->rotary_cos, bytes, false);
  args->rotary_sin = provide_numbers(args->rotary_sin, bytes, false);
}

bool furnish(call *drawn) {
  far_forward_args *args = &drawn->forward;
  furnish_sequences(args);
  furnish_forward(args);
  if (drawn->pass == BACKWARD) furnish_backward(&drawn->backward, args);
  if (drawn->pass == APPEND) furnish_append(&drawn->append, args);
  /* Broadcast tensors take little memory for much work. */
  const int64_t counts[] = {args->batch, args->query_heads, args->query_length, args->key_length};
  double pairs = 1;
  for (int i = 0; i < COUNT(counts); i++) pairs *= (double)MOST(counts[i], 1);
  return !too_large && pairs <= MOST_ROW_KEY_PAIRS;
}

/* ---- Making the call ---- */

static bool is_written(const far_tensor *tensor, far_extents extents, int64_t channels, int32_t dtype) {
  const int bytes = far_dtype_bytes(dtype);
  for (int64_t row = 0; row < far_rows(extents); row++) {
    const int64_t head = row % extents.heads, token = row / extents.heads % extents.tokens;
    const int64_t first = row / extents.heads / extents.tokens * tensor->batch_stride + token * tensor->token_stride +
                          head * tensor->head_stride;
    const unsigned char *top_bytes = (const unsigned char *)tensor->data + first * bytes + bytes - 1;
    for (int64_t channel = 0; channel < channels; channel++) {
      if ((top_bytes[channel * bytes] & 0x7f) >= 0x7c) return false; /* Huge, infinite or NaN. */
    }
  }
  return true;
}

bool has_results(const call *made) {
  const far_forward_args *args = &made->forward;
  const far_extents queries = far_query_extents(args), keys = far_key_extents(args);
  if (made->pass == APPEND) {
    return !made->append.rotary_cos || is_written(&made->append.rotated_q, queries, args->head_size, args->dtype);
  }
  if (made->pass == FORWARD) return is_written(&args->out, queries, args->value_head_size, args->dtype);
  return is_written(&made->backward.q_gradient, queries, args->head_size, args->dtype) &&
         is_written(&made->backward.k_gradient, keys, args->head_size, args->dtype) &&
         is_written(&made->backward.v_gradient, keys, args->value_head_size, args->dtype);
}

static const void *as_sized(const void *ours, size_t our_size) {
  const size_t claimed = *(const size_t *)ours;
  const size_t size = claimed < sizeof claimed || claimed > MOST_BYTES ? sizeof claimed : claimed;
  return memcpy(allocate(size), ours, LEAST(size, our_size));
}

far_status make_call(far_device *device, const call *drawn, far_error *error) {
  const far_forward_args *forward = as_sized(&drawn->forward, sizeof drawn->forward);
  far_backward_args backward = drawn->backward;
  far_append_args append = drawn->append;
  backward.forward = backward.forward ? forward : NULL;
  append.forward = append.forward ? forward : NULL;
  if (drawn->pass == BACKWARD) return far_backward(device, as_sized(&backward, sizeof backward), error);
  if (drawn->pass == APPEND) return far_append(device, as_sized(&append, sizeof append), error);
  return far_forward(device, forward, error);
}
