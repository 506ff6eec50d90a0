#include "cpu/sparse_plan.h"

#include <stdlib.h>

#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"

enum {
  TASK_ELEMENTS = 512 *
      128, /* Of queries, which stay in the L2 cache. Neighbouring tiles keep many of the same blocks. */
  TASKS_PER_THREAD = 4,
};

typedef struct stages {
  const far_cpu_sparse_kernel *grouping, *attending;
} stages;

static stages choose_stages(far_cpu_isa isa, const far_forward_args *args) {
#if defined(__x86_64__)
  if (isa >= FAR_CPU_AVX512_BF16 && args->int8 != FAR_NO_INT8) {
    return (stages){&far_cpu_grouping_avx512, &far_cpu_sparse_int8_avx512};
  }
#endif
  if (args->int8 != FAR_NO_INT8) return (stages){&far_cpu_grouping_portable, &far_cpu_sparse_int8_portable};
#if defined(__x86_64__)
  if (isa >= FAR_CPU_AVX512_BF16 && args->dtype == FAR_BFLOAT16) {
    return (stages){&far_cpu_grouping_avx512, &far_cpu_sparse_avx512_bf16};
  }
  if (isa >= FAR_CPU_AVX512) return (stages){&far_cpu_grouping_avx512, &far_cpu_sparse_avx512};
  if (isa >= FAR_CPU_AVX2) return (stages){&far_cpu_grouping_avx2, &far_cpu_sparse_avx2};
#else
  (void)isa;
#endif
  return (stages){&far_cpu_grouping_portable, &far_cpu_sparse_portable};
}

static int64_t all_heads(const far_forward_args *args) { return args->batch * args->key_heads; }

static size_t token_bytes(const far_forward_args *args) {
  return (size_t)(args->head_size * far_dtype_bytes(args->dtype));
}

static far_cpu_grouped_head *carve_heads(const far_cpu_plan *plan, scratch_arena *arena) {
  const far_forward_args *args = plan->args;
  const int64_t blocks = divide_up(plan->keys, FAR_SPARSE_KEYS);
  far_cpu_grouped_head *heads = carve(arena, all_heads(args), sizeof *heads);
  for (int64_t i = 0; i < all_heads(args); i++) {
    far_cpu_grouped_head head = {0};
    head.orders[FAR_CPU_ROWS].tokens = carve(arena, plan->rows, sizeof(int32_t));
    head.orders[FAR_CPU_KEYS].tokens = carve(arena, plan->keys, sizeof(int32_t));
    head.mean_keys = carve(arena, blocks * FAR_CPU_BLOCK_CLUSTERS, token_bytes(args));
    head.mean_values = carve(arena, blocks * FAR_CPU_BLOCK_CLUSTERS, token_bytes(args));
    head.block_keys = carve(arena, blocks * args->head_size, sizeof(float));
    head.block_bonuses = carve(arena, blocks, sizeof(float));
    if (heads) heads[i] = head;
  }
  return heads;
}

static far_cpu_job job_of(const far_cpu_sparse_plan *plan, const far_cpu_sparse_kernel *kernel, int64_t threads,
                          int64_t tasks_per_head) {
  return (far_cpu_job){.parallel_for = plan->dense.args->parallel_for,
                       .threads = threads,
                       .tasks = all_heads(plan->dense.args) * tasks_per_head,
                       .scratch_bytes = kernel->scratch_bytes(plan),
                       .context = plan,
                       .run_task = kernel->run_task};
}

/* Each thread holds the features of the longer side, so only as many work as fit in the size of q, k and v. */
static far_status group(const far_cpu_sparse_plan *plan, const far_cpu_sparse_kernel *kernel, size_t bytes_in_use,
                        far_error *error) {
  const far_forward_args *args = plan->dense.args;
  const int64_t rows = all_heads(args) * plan->dense.rows, keys = all_heads(args) * plan->dense.keys;
  const double work = far_cpu_grouping_cost(args).per_token * (double)((rows + keys) * args->head_size);
  far_cpu_job job = job_of(plan, kernel, far_cpu_worthwhile_threads(args, work), FAR_CPU_SIDES);
  const int64_t room = (rows + 2 * keys) * (int64_t)token_bytes(args) - (int64_t)bytes_in_use;
  job.threads = max_of(min_of(job.threads, room / (int64_t)job.scratch_bytes), 1);
  return far_cpu_run_job(&job, error);
}

static far_status attend(far_cpu_sparse_plan *plan, const far_cpu_sparse_kernel *kernel, far_error *error) {
  far_cpu_plan *dense = &plan->dense;
  const far_forward_args *args = dense->args;
  const int64_t threads = far_cpu_worthwhile_threads(args, dense->work * ((double)args->keep + 1.0 / FAR_CLUSTER));
  const int64_t tiles = all_heads(args) * divide_up(dense->rows, FAR_SPARSE_ROWS);
  const int64_t most_tiles = TASK_ELEMENTS / args->head_size / FAR_SPARSE_ROWS;
  dense->block_rows = FAR_SPARSE_ROWS * min_of(divide_up(tiles, threads * TASKS_PER_THREAD), most_tiles);
  dense->row_blocks = divide_up(dense->rows, dense->block_rows);
  const far_cpu_job job = job_of(plan, kernel, threads, dense->row_blocks);
  return far_cpu_run_job(&job, error);
}

far_status far_cpu_run_sparse(const far_forward_args *args, const char **kernel, far_error *error) {
  far_cpu_isa isa;
  FAR_TRY(far_cpu_choose_isa(&isa, error));
  const stages kernels = choose_stages(isa, args);
  far_cpu_sparse_plan plan = {.dense = far_cpu_start_plan(args, NULL, 0, args->batch)};

  scratch_arena measured = {0};
  (void)carve_heads(&plan.dense, &measured);
  char *memory = malloc(measured.used);
  if (!memory) return far_cpu_out_of_memory(measured.used, "the order of the tokens", error);
  plan.heads = carve_heads(&plan.dense, &(scratch_arena){.memory = memory});

  far_status status = group(&plan, kernels.grouping, measured.used, error);
  if (status == FAR_OK) status = attend(&plan, kernels.attending, error);
  free(memory);
  *kernel = kernels.attending->names[args->dtype];
  return status;
}
