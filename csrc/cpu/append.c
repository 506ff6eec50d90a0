/* Appends to a KV cache, and rotates. The work is small beside attention's, so the portable vocabulary serves. */
#include <string.h>

#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"

#include "cpu/vector_portable.h"

#include "cpu/tensors.h"

/* Moving an element takes about as long as multiplying this many. */
enum { ELEMENT_COST = 8 };

/* Rotates the first rotary_size channels by a row of the tables. The target may be the source. */
static void rotate(const far_append_args *args, char *target, const char *source, int64_t position) {
  const int32_t dtype = args->forward->dtype;
  const int64_t size = args->rotary_size, pairs = size / 2, table_bytes = pairs * element_bytes(dtype);
  const char *cosines = (const char *)args->rotary_cos + position * table_bytes;
  const char *sines = (const char *)args->rotary_sin + position * table_bytes;
  for (int64_t pair = 0; pair < pairs; pair += LANES) {
    const vec cosine = load_elements(cosines, dtype, pair, pairs), sine = load_elements(sines, dtype, pair, pairs);
    if (!args->rotary_interleaved) {
      const vec x = load_elements(source, dtype, pair, pairs), y = load_elements(source, dtype, pairs + pair, size);
      store_elements(target, dtype, pair, pairs, x * cosine - y * sine);
      store_elements(target, dtype, pairs + pair, size, x * sine + y * cosine);
      continue;
    }
    const bool has_second = 2 * pair + LANES < size;
    const vec first = load_elements(source, dtype, 2 * pair, size);
    const vec second = has_second ? load_elements(source, dtype, 2 * pair + LANES, size) : first;
    const vec x = vec_evens(first, second), y = vec_odds(first, second);
    const vec turned_x = x * cosine - y * sine, turned_y = x * sine + y * cosine;
    store_elements(target, dtype, 2 * pair, size, (vec){turned_x[0], turned_y[0], turned_x[1], turned_y[1]});
    if (has_second) {
      store_elements(target, dtype, 2 * pair + LANES, size, (vec){turned_x[2], turned_y[2], turned_x[3], turned_y[3]});
    }
  }
}
_Static_assert(LANES == 4, "rotate interleaves four lanes");

/* Copies a token of q or k, rotated if there are tables. */
static void move_token(const far_append_args *args, char *target, const char *source, int64_t position) {
  const int64_t bytes = element_bytes(args->forward->dtype), rotated = args->rotary_cos ? args->rotary_size : 0;
  if (rotated) rotate(args, target, source, position);
  memmove(target + rotated * bytes, source + rotated * bytes, (size_t)((args->forward->head_size - rotated) * bytes));
}

static void append_head(const far_append_args *args, int64_t batch, int64_t head) {
  const far_forward_args *forward = args->forward;
  const int32_t dtype = forward->dtype;
  const far_sequence sequence = far_cpu_sequence(forward, batch);
  for (int64_t token = 0; token < forward->appended_keys; token++) {
    const int64_t position = cached_keys(forward, batch) + token;
    const token_place from = {batch, token, head};
    const token_place to = place_of_key(forward, &sequence, head, position - sequence.first_key);
    move_token(args, token_address(&forward->k, dtype, to), token_address(&args->new_k, dtype, from), position);
    memmove(token_address(&forward->v, dtype, to), token_address(&args->new_v, dtype, from),
            (size_t)(forward->value_head_size * element_bytes(dtype)));
  }
}

static void rotate_queries(const far_append_args *args, int64_t batch, int64_t head) {
  const far_forward_args *forward = args->forward;
  for (int64_t token = 0; token < forward->query_length; token++) {
    const token_place place = {batch, token, head};
    move_token(args, token_address(&args->rotated_q, forward->dtype, place),
               token_address(&forward->q, forward->dtype, place),
               cached_keys(forward, batch) + (far_queries_advance(forward) ? token : 0));
  }
}

/* A task is one head of the cache or of q. It takes the entries in order, so of two that share a slot the last wins. */
static void run_task(const void *context, int64_t index, void *scratch) {
  (void)scratch;
  const far_append_args *args = context;
  const int64_t key_heads = args->forward->key_heads;
  for (int64_t batch = 0; batch < args->forward->batch; batch++) {
    if (index < key_heads) append_head(args, batch, index);
    if (index >= key_heads) rotate_queries(args, batch, index - key_heads);
  }
}

static far_status check_entry(const far_append_args *args, int64_t batch, far_error *error) {
  const far_forward_args *forward = args->forward;
  const far_sequence sequence = far_cpu_sequence(forward, batch);
  const int64_t cached = cached_keys(forward, batch);
  FAR_TRY(far_cpu_check_pages(forward, &sequence, span_at(cached, forward->appended_keys), error));

  const int64_t queries = far_queries_advance(forward) ? forward->query_length : min_of(forward->query_length, 1);
  const int64_t last = cached + max_of(forward->appended_keys, queries) - 1;
  if (!args->rotary_cos || last < args->rotary_positions) return FAR_OK;
  return FAR_FAIL(error, FAR_INVALID_ARGUMENT,
                  "cache_seqlens[%lld] is %lld, so a token is rotated by position %lld; rotary_cos and rotary_sin have "
                  "%lld positions (key_lengths and rotary_positions in the C API)",
                  (long long)batch, (long long)cached, (long long)last, (long long)args->rotary_positions);
}

far_status far_cpu_append(const far_append_args *args, const char **kernel, far_error *error) {
  static const char *const names[] = FAR_CPU_KERNEL_NAMES("append_portable");
  const far_forward_args *forward = args->forward;
  FAR_TRY(far_cpu_check_sequences(forward, error));
  for (int64_t batch = 0; batch < forward->batch; batch++) FAR_TRY(check_entry(args, batch, error));

  const int64_t query_heads = args->rotary_cos ? forward->query_heads : 0;
  const int64_t tokens = 2 * forward->appended_keys * forward->key_heads + forward->query_length * query_heads;
  const double work = (double)(forward->batch * tokens) * (double)(forward->head_size * ELEMENT_COST);
  *kernel = names[forward->dtype];
  return far_cpu_run_job(&(far_cpu_job){.parallel_for = forward->parallel_for,
                                        .threads = far_cpu_worthwhile_threads(forward, work),
                                        .tasks = forward->key_heads + query_heads,
                                        .context = args,
                                        .run_task = run_task},
                         error);
}
