/* Turns a row's softmax state into its output and LSE, directly or by way of the partial results of key splits. */
#ifndef FAR_CPU_RESULTS_H
#define FAR_CPU_RESULTS_H

#include "cpu/dropout_lanes.h"
#include "cpu/scores.h"
#include "cpu/tensors.h"

typedef struct row_state {
  const vec *output; /* The sum over keys of exp(score - maximum) * value, without those dropped. */
  float maximum;
  float sum;         /* Of exp(score - maximum): 0 if no key was visible, otherwise at least 1, or NaN. */
  float rounded_sum; /* Of the same terms as the product with V took them, which may be in bf16. */
} row_state;

/* ln(x) for 1 <= x < 2^64, keeping NaN. Its own series gives the same bits with every libm. */
INLINE double natural_log(float x) {
  const uint32_t exponent = (((uvec)vec_splat(x))[0] >> 23U) - 127;
  const double mantissa = (double)x / (double)(UINT64_C(1) << (exponent % 64));
  const double z = (mantissa - 1) / (mantissa + 1); /* ln(mantissa) = 2 atanh(z), and z < 1/3. */
  double series = 0;
  UNROLL for (int power = 15; power >= 1; power -= 2) series = series * z * z + 1.0 / power;
  return exponent * 0.6931471805599453 + 2 * z * series;
}

/* With `token`, the remainder makes a mean of V whose weights add up to exactly 1, so an offset in V adds no error. */
INLINE void write_remainder(const far_forward_args *args, char *remainder, const char *token, row_state state,
                            float keys_share) {
  const int64_t size = args->value_head_size;
  const float factor = kept_scale(args) / state.rounded_sum * keys_share;
  for (int64_t first = 0; first < size; first += LANES) {
    const vec rounded = load_elements(token, args->dtype, first, size);
    store_elements(remainder, args->dtype, first, size, state.output[first / LANES] * factor - rounded);
  }
}

INLINE void write_output(const far_forward_args *args, token_place place, row_state state) {
  float maximum = state.maximum, sum = state.sum, keys_share = 1;
  if (args->sinks && args->sinks[place.head] != -__builtin_inff()) {
    const float sink = args->sinks[place.head];
    if (sink > maximum) maximum = sink;
    const float keys_sum = state.sum * vec_exp(vec_splat(state.maximum - maximum))[0];
    sum = keys_sum + vec_exp(vec_splat(sink - maximum))[0];
    keys_share = keys_sum / sum;
  }
  const bool empty = state.sum == 0;
  const int64_t index = lse_index(args, place);
  char *token = token_address(&args->out, args->dtype, place);
  if (empty) __builtin_memset(token, 0, out_row_bytes(args));
  if (!empty)
    store_token(token, args->dtype, args->value_head_size, state.output, kept_scale(args) / state.sum * keys_share);
  if (args->out_remainder && empty) __builtin_memset(out_remainder_of(args, index), 0, out_row_bytes(args));
  if (args->out_remainder && !empty) write_remainder(args, out_remainder_of(args, index), token, state, keys_share);
  if (!args->lse) return;

  const double log_sum = sum == 0 ? 0 : natural_log(sum);
  const float lse = sum == 0 ? __builtin_inff() : (float)(maximum + log_sum);
  args->lse[index] = lse;
  if (args->lse_remainder) args->lse_remainder[index] = sum == 0 ? 0 : (float)((double)maximum - lse + log_sum);
}

INLINE float *partial_of(const far_cpu_plan *plan, int64_t batch, int64_t key_head, int64_t row, int64_t split) {
  const int64_t head = (batch - plan->first_batch) * plan->args->key_heads + key_head;
  const int64_t index = (head * plan->rows + row) * plan->splits + split;
  return plan->partials + index * (plan->args->value_head_size + FAR_CPU_STATE_FLOATS);
}

/* Takes a row's state after the last of a task's keys. */
INLINE void finish_row(const far_cpu_plan *plan, const far_cpu_task *task, int64_t key_head, int64_t row,
                       row_state state) {
  if (plan->splits == 1) {
    write_output(plan->args, place_of_row(plan, &task->sequence, key_head, row), state);
    return;
  }
  const int64_t size = plan->args->value_head_size;
  float *partial = partial_of(plan, task->sequence.batch, key_head, row, task->split);
  store_token((char *)partial, FAR_FLOAT32, size, state.output, 1);
  partial[size] = state.maximum;
  partial[size + 1] = state.sum;
  partial[size + 2] = state.rounded_sum;
}

INLINE void merge_row(const far_cpu_plan *plan, const far_sequence *sequence, int64_t key_head, int64_t row,
                      vec *output) {
  const int64_t batch = sequence->batch, size = plan->args->value_head_size;
  row_state state = {.output = output, .maximum = INITIAL_MAXIMUM};
  for (int64_t split = 0; split < plan->splits; split++) {
    const float maximum = partial_of(plan, batch, key_head, row, split)[size];
    if (maximum > state.maximum) state.maximum = maximum;
  }
  for (int64_t v = 0; v * LANES < size; v++) output[v] = vec_splat(0);
  for (int64_t split = 0; split < plan->splits; split++) {
    const float *partial = partial_of(plan, batch, key_head, row, split);
    const vec weight = vec_exp(vec_splat(partial[size] - state.maximum));
    state.sum += weight[0] * partial[size + 1];
    state.rounded_sum += weight[0] * partial[size + 2];
    for (int64_t v = 0; v * LANES < size; v++) {
      output[v] = vec_fma(weight, load_elements((const char *)partial, FAR_FLOAT32, v * LANES, size), output[v]);
    }
  }
  write_output(plan->args, place_of_row(plan, sequence, key_head, row), state);
}

/* The planner keeps the partial results few, so one thread merges them. `scratch` holds one fp32 row. */
ROUTINE void merge_splits(const far_cpu_plan *plan, void *scratch) {
  for (int64_t batch = plan->first_batch; batch < plan->first_batch + plan->batches; batch++) {
    const far_sequence sequence = far_cpu_sequence(plan->args, batch);
    for (int64_t key_head = 0; key_head < plan->args->key_heads; key_head++) {
      for (int64_t row = 0; row < plan->rows; row++) merge_row(plan, &sequence, key_head, row, scratch);
    }
  }
}

#endif
