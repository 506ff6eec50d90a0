/* The forward and backward passes: one plan for each length of sequence, and all their tasks run as one job. */
#include <stdlib.h>

#include "abi/args.h"
#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"

enum { MOST_SURVEYS = 1 << 24 };

typedef struct schedule {
  const far_cpu_kernel *kernels[FAR_CPU_METHODS];
  far_cpu_plan *plans; /* Those with work to do, the largest first. */
  int64_t count;
  int64_t threads;
  bool sums_like_backward; /* See far_cpu_plan. */
} schedule;

static const far_cpu_kernel *choose_kernel(far_cpu_isa isa, far_cpu_method method, const far_forward_args *args) {
#if defined(__x86_64__)
  if (isa >= FAR_CPU_AVX512_BF16 && args->int8 != FAR_NO_INT8) return &far_cpu_int8_avx512;
#endif
  if (args->int8 != FAR_NO_INT8) return &far_cpu_int8_portable;
#if defined(__x86_64__)
  if (isa >= FAR_CPU_AVX512_BF16 && args->dtype == FAR_BFLOAT16 && method != FAR_CPU_DECODE) {
    return &far_cpu_kernels_avx512_bf16[method];
  }
  if (isa >= FAR_CPU_AVX512) return &far_cpu_kernels_avx512[method];
  if (isa >= FAR_CPU_AVX2) return &far_cpu_kernels_avx2[method];
#else
  (void)isa;
#endif
  return &far_cpu_kernels_portable[method];
}

/* A Shell sort. Small plans come last, to even out the end. */
static void sort_by_work(far_cpu_plan *plans, int64_t count) {
  for (int64_t gap = count; gap > 1;) {
    gap = max_of(gap / 3, 1);
    for (int64_t i = gap; i < count; i++) {
      const far_cpu_plan plan = plans[i];
      int64_t place = i;
      for (; place >= gap && plans[place - gap].work < plan.work; place -= gap) plans[place] = plans[place - gap];
      plans[place] = plan;
    }
  }
}

/* Each plan takes `entries` of the batch. */
static void make_plans(schedule *s, const far_forward_args *args, const far_backward_args *gradients, int64_t entries) {
  double work = 0;
  s->count = 0;
  for (int64_t batch = 0; batch < args->batch; batch += entries) {
    far_cpu_plan plan = far_cpu_start_plan(args, gradients, batch, entries);
    plan.sums_like_backward = s->sums_like_backward;
    if (plan.work > 0) s->plans[s->count++] = plan;
    work += plan.work;
  }
  sort_by_work(s->plans, s->count);
  s->threads = far_cpu_worthwhile_threads(args, gradients ? 2 * work : work);
  for (int64_t i = 0; i < s->count; i++) far_cpu_cut_plan(&s->plans[i], s->plans[i].work / work, s->threads);
}

static void run_task(const void *context, int64_t index, void *scratch) {
  const schedule *s = context;
  far_span candidates = {0, s->count};
  while (span_length(candidates) > 1) {
    const int64_t middle = (candidates.begin + candidates.end) / 2;
    *(s->plans[middle].first_task <= index ? &candidates.begin : &candidates.end) = middle;
  }
  const far_cpu_plan *plan = &s->plans[candidates.begin];
  const far_cpu_task task = far_cpu_task_at(plan, index - plan->first_task);
  s->kernels[plan->method]->run_task(plan, &task, scratch);
}

static void merge_splits(const void *context, void *scratch) {
  const schedule *s = context;
  for (const far_cpu_plan *plan = s->plans; plan < s->plans + s->count; plan++) {
    if (plan->partial_floats) s->kernels[plan->method]->merge_splits(plan, scratch);
  }
}

static far_status run_plans(schedule *s, far_parallel_for_fn parallel_for, far_error *error) {
  far_cpu_job job = {.parallel_for = parallel_for, .threads = s->threads, .context = s, .run_task = run_task};
  size_t partial_bytes = 0;
  for (far_cpu_plan *plan = s->plans; plan < s->plans + s->count; plan++) {
    const size_t scratch_bytes = s->kernels[plan->method]->scratch_bytes(plan);
    if (scratch_bytes > job.scratch_bytes) job.scratch_bytes = scratch_bytes;
    plan->first_task = job.tasks;
    job.tasks += plan->tasks;
    partial_bytes += (size_t)plan->partial_floats * sizeof(float);
  }
  if (partial_bytes == 0) return far_cpu_run_job(&job, error);

  float *partials = malloc(partial_bytes);
  if (!partials) return far_cpu_out_of_memory(partial_bytes, "partial results", error);
  for (int64_t i = 0, used = 0; i < s->count; used += s->plans[i++].partial_floats) {
    s->plans[i].partials = partials + used;
  }
  job.finish = merge_splits;
  const far_status status = far_cpu_run_job(&job, error);
  free(partials);
  return status;
}

/* Heads and passes over the keys share what they learn of a mask. Without the memory each reads it anew. */
static _Atomic float *allocate_surveys(far_cpu_plan *plan, int64_t panel_rows) {
  const far_forward_args *args = plan->args;
  if (!args->mask.data || is_key_mask(plan) || panel_rows == 0) return NULL;
  plan->panels = divide_up(plan->rows, panel_rows);
  const int64_t lines = (args->mask.batch_stride ? args->batch : 1) * surveyed_heads(args) * plan->panels;
  const int64_t tiles = divide_up(plan->keys, plan->key_tile);
  if (lines == 0 || tiles == 0 || lines > MOST_SURVEYS / tiles) return NULL;
  return calloc((size_t)(lines * tiles), sizeof(_Atomic float));
}

/* A call with a mask has one plan. */
static far_status run_with_surveys(schedule *s, far_parallel_for_fn parallel_for, far_error *error) {
  if (s->count != 1) return run_plans(s, parallel_for, error);
  far_cpu_plan *plan = s->plans;
  plan->surveys = allocate_surveys(plan, s->kernels[plan->method]->panel_rows);
  const far_status status = run_plans(s, parallel_for, error);
  free((void *)plan->surveys);
  return status;
}

/* Whether a backward pass will follow that could not repeat the decode kernel's weights. It adds a score's products in
 * another order, and the last bit of a huge score changes a weight entirely. */
static bool must_sum_like_backward(const schedule *s, const far_forward_args *args) {
  if (!args->lse_remainder) return false;
  bool decoded = false;
  for (int64_t i = 0; i < s->count; i++) decoded |= s->plans[i].method == FAR_CPU_DECODE;
  for (int64_t row = 0; decoded && row < far_rows(far_query_extents(args)); row++) {
    if (__builtin_fabsf(args->lse[row]) > FAR_HUGE_LSE && args->lse[row] != __builtin_inff()) return true;
  }
  return false;
}

/* A call that mixes methods is named after its largest sequence. */
static far_status run_pass(const far_forward_args *args, const far_backward_args *gradients, const char **kernel,
                           far_error *error) {
  far_cpu_isa isa;
  FAR_TRY(far_cpu_choose_isa(&isa, error));
  FAR_TRY(far_cpu_check_sequences(args, error));

  const int64_t entries = args->query_offsets || args->key_starts || args->key_lengths ? 1 : args->batch;
  const size_t plan_bytes = (size_t)(args->batch / entries) * sizeof(far_cpu_plan);
  schedule s = {.plans = malloc(plan_bytes)};
  if (!s.plans) return far_cpu_out_of_memory(plan_bytes, "planning", error);
  for (far_cpu_method method = 0; method < FAR_CPU_METHODS; method++) {
    s.kernels[method] = choose_kernel(isa, method, args);
  }
  far_cpu_clear_stray_rows(args, gradients);
  make_plans(&s, args, gradients, entries);
  far_status status = run_with_surveys(&s, args->parallel_for, error);
  if (status == FAR_OK && must_sum_like_backward(&s, args)) {
    s.sums_like_backward = true;
    make_plans(&s, args, gradients, entries);
    status = run_with_surveys(&s, args->parallel_for, error);
  }
  const far_cpu_method idle_method = gradients ? FAR_CPU_BACKWARD : FAR_CPU_TILED;
  *kernel = s.kernels[s.count > 0 ? s.plans[0].method : idle_method]->names[args->dtype];
  free(s.plans);
  return status;
}

/* Measured on a Zen 5. Each task finds its centres and quantises the keys that it reads, and Q and K are padded to 64
 * or 128 channels. bf16 has fast products of its own. */
bool far_cpu_int8_pays(const far_forward_args *args) {
  enum { FEWEST_TASK_ROWS = 256, TASKS_PER_THREAD = 4 };
  far_cpu_isa isa;
  if (far_cpu_choose_isa(&isa, NULL) != FAR_OK || isa < FAR_CPU_AVX512_BF16) return false;
  const bool is_bf16 = args->dtype == FAR_BFLOAT16;
  const int64_t tasks = args->threads > 1 ? args->threads * TASKS_PER_THREAD : 1;
  const int64_t rows = min_of(args->query_length * far_group(args), far_rows(far_query_extents(args)) / tasks);
  return rows >= FEWEST_TASK_ROWS && args->key_length >= (is_bf16 ? 1024 : 256) &&
         8 * args->head_size >= (is_bf16 ? 7 : 4) * round_up(args->head_size, FAR_MAX_INT8_HEAD_SIZE / 2);
}

far_status far_cpu_forward(const far_forward_args *args, const char **kernel, far_error *error) {
  if (args->keep != 0) return far_cpu_run_sparse(args, kernel, error);
  FAR_TRY(run_pass(args, NULL, kernel, error));
  far_cpu_clear_stray_queries(args, &args->out, args->value_head_size);
  return FAR_OK;
}

far_status far_cpu_backward(const far_backward_args *args, const char **kernel, far_error *error) {
  const far_forward_args *forward = args->forward;
  FAR_TRY(run_pass(forward, args, kernel, error));
  far_cpu_clear_stray_queries(forward, &args->q_gradient, forward->head_size);
  far_cpu_clear_stray_keys(forward, &args->k_gradient, forward->head_size);
  far_cpu_clear_stray_keys(forward, &args->v_gradient, forward->value_head_size);
  return FAR_OK;
}
