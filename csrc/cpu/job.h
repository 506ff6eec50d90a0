/* Runs numbered tasks on threads, each with scratch memory of its own and in the kernels' floating-point mode. */
#ifndef FAR_CPU_JOB_H
#define FAR_CPU_JOB_H

#include "flash_attn_rocm.h"

#define FAR_CPU_SCRATCH_ALIGNMENT 64

typedef struct far_cpu_job {
  far_parallel_for_fn parallel_for; /* May be NULL. */
  int64_t threads, tasks;           /* Tasks start in order. */
  size_t scratch_bytes;             /* A multiple of FAR_CPU_SCRATCH_ALIGNMENT. */
  const void *context;
  void (*run_task)(const void *context, int64_t index, void *scratch);
  void (*finish)(const void *context, void *scratch); /* NULL, or run once after all tasks. */
} far_cpu_job;

/* How many of the caller's threads repay waking them, for work that costs as much as multiplying so many elements. */
int64_t far_cpu_worthwhile_threads(const far_forward_args *args, double work);

far_status far_cpu_run_job(const far_cpu_job *job, far_error *error);

far_status far_cpu_out_of_memory(size_t bytes, const char *purpose, far_error *error);

#endif
