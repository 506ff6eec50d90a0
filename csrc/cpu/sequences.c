#include "cpu/sequences.h"

#include <string.h>

#include "base/error.h"

/* Messages give an array's name in Python, and then in C. */
typedef struct named_array {
  const char *python_name, *name;
  const int32_t *values;
} named_array;

static far_status check_value(named_array array, int64_t index, int64_t least, int64_t most, const char *reason,
                              far_error *error) {
  if (!array.values || (array.values[index] >= least && array.values[index] <= most)) return FAR_OK;
  return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "%s[%lld] is %d; it must be from %lld to %lld, %s (%s in the C API)",
                  array.python_name, (long long)index, (int)array.values[index], (long long)least, (long long)most,
                  reason, array.name);
}

static far_status check_offsets(named_array array, int64_t batch, int64_t total, int64_t room, far_error *error) {
  for (int64_t i = 0; i <= batch; i++) {
    const int64_t previous = i > 0 ? array.values[i - 1] : 0;
    FAR_TRY(check_value(array, i, previous, total, "as offsets ascend and stay within the tokens", error));
    if (i > 0 && array.values[i] - previous > room) {
      return FAR_FAIL(error, FAR_INVALID_ARGUMENT,
                      "%s[%lld] is %d, which gives sequence %lld a length of %lld; block_table has room for %lld "
                      "(%s in the C API)",
                      array.python_name, (long long)i, (int)array.values[i], (long long)(i - 1),
                      (long long)(array.values[i] - previous), (long long)room, array.name);
    }
  }
  return FAR_OK;
}

static far_status check_packing(const far_forward_args *args, far_error *error) {
  const named_array queries = {"cu_seqlens_q", "query_offsets", args->query_offsets};
  const named_array keys = {"cu_seqlens_k", "key_offsets", args->key_offsets};
  FAR_TRY(check_offsets(queries, args->batch, args->total_queries, args->total_queries, error));
  return check_offsets(keys, args->batch, args->block_table ? INT32_MAX : args->total_keys, far_key_room(args), error);
}

static far_status check_cache(const far_forward_args *args, int64_t batch, far_error *error) {
  const named_array lengths = {"cache_seqlens", "key_lengths", args->key_lengths};
  const named_array starts = {"cache_leftpad", "key_starts", args->key_starts};
  const named_array batches = {"cache_batch_idx", "key_batches", args->key_batches};
  const char *room = args->appended_keys ? "the room in the cache less the new keys" : "the room in the cache";
  FAR_TRY(check_value(lengths, batch, 0, args->key_length - args->appended_keys, room, error));
  FAR_TRY(check_value(starts, batch, 0, cached_keys(args, batch) + args->appended_keys, "the entry's length", error));
  return check_value(batches, batch, 0, args->cache_entries - 1, "the cache's last entry", error);
}

far_status far_cpu_check_pages(const far_forward_args *args, const far_sequence *sequence, far_span keys,
                               far_error *error) {
  if (!sequence->pages || span_length(keys) == 0) return FAR_OK;
  for (int64_t i = keys.begin / args->page_size; i * args->page_size < keys.end; i++) {
    if (sequence->pages[i] >= 0 && sequence->pages[i] < args->cache_entries) continue;
    return FAR_FAIL(
        error, FAR_INVALID_ARGUMENT, "block_table[%lld, %lld] is %d; it must be from 0 to %lld, the cache's last page",
        (long long)sequence->batch, (long long)i, (int)sequence->pages[i], (long long)(args->cache_entries - 1));
  }
  return FAR_OK;
}

far_status far_cpu_check_sequences(const far_forward_args *args, far_error *error) {
  if (args->query_offsets) FAR_TRY(check_packing(args, error));
  if (!args->key_lengths && !args->key_starts && !args->key_batches && !args->block_table) return FAR_OK;
  for (int64_t batch = 0; batch < args->batch; batch++) {
    FAR_TRY(check_cache(args, batch, error));
    const far_sequence sequence = far_cpu_sequence(args, batch);
    /* A server may free the pages that a sliding window has left behind. */
    const far_span seen = {max_of(sequence.keys - sequence.queries - args->window_left, 0), sequence.keys};
    if (sequence.queries > 0) FAR_TRY(far_cpu_check_pages(args, &sequence, seen, error));
  }
  return FAR_OK;
}

far_sequence far_cpu_sequence(const far_forward_args *args, int64_t batch) {
  far_sequence sequence = {.batch = batch, .key_batch = args->key_batches ? args->key_batches[batch] : batch};
  if (args->block_table) sequence.pages = args->block_table + batch * args->block_table_stride;
  if (args->query_offsets) {
    sequence.first_query = args->query_offsets[batch];
    sequence.queries = args->query_offsets[batch + 1] - sequence.first_query;
    sequence.first_key = args->key_offsets[batch];
    sequence.keys = args->key_offsets[batch + 1] - sequence.first_key;
  } else {
    sequence.queries = args->query_length;
    sequence.first_key = args->key_starts ? args->key_starts[batch] : 0;
    sequence.keys = cached_keys(args, batch) + args->appended_keys - sequence.first_key;
  }
  return sequence;
}

/* `token`, unless it belongs to an entry: then the first after all entries. */
static int64_t next_stray(const int32_t *offsets, int64_t batch, int64_t token) {
  return token == offsets[0] ? offsets[batch] : token;
}

static void clear_strays(const far_forward_args *args, const int32_t *offsets, far_extents extents,
                         const far_tensor *tensor, int64_t head_size) {
  if (!offsets) return;
  const size_t bytes = (size_t)(head_size * far_dtype_bytes(args->dtype));
  for (int64_t token = next_stray(offsets, args->batch, 0); token < extents.tokens;
       token = next_stray(offsets, args->batch, token + 1)) {
    for (int64_t head = 0; head < extents.heads; head++) {
      memset(token_address(tensor, args->dtype, (token_place){0, token, head}), 0, bytes);
    }
  }
}

void far_cpu_clear_stray_queries(const far_forward_args *args, const far_tensor *tensor, int64_t head_size) {
  clear_strays(args, args->query_offsets, far_query_extents(args), tensor, head_size);
}

void far_cpu_clear_stray_keys(const far_forward_args *args, const far_tensor *tensor, int64_t head_size) {
  clear_strays(args, args->key_offsets, far_key_extents(args), tensor, head_size);
}

void far_cpu_clear_stray_rows(const far_forward_args *args, const far_backward_args *gradients) {
  if (!args->query_offsets) return;
  for (int64_t token = next_stray(args->query_offsets, args->batch, 0); token < args->total_queries;
       token = next_stray(args->query_offsets, args->batch, token + 1)) {
    for (int64_t head = 0; head < args->query_heads; head++) {
      const int64_t index = lse_index(args, (token_place){0, token, head});
      const bool has_sink = args->sinks && args->sinks[head] != -__builtin_inff();
      if (gradients) {
        const float *of_lse = gradients->lse_gradient;
        if (args->sinks) gradients->sink_gradients[index] = has_sink && of_lse ? of_lse[index] : 0;
        continue;
      }
      if (args->lse) args->lse[index] = has_sink ? args->sinks[head] : __builtin_inff();
      if (args->lse_remainder) args->lse_remainder[index] = 0;
      if (args->out_remainder) memset(out_remainder_of(args, index), 0, out_row_bytes(args));
    }
  }
}
