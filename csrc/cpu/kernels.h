/* The kernels of each instruction set.
 *
 * The algorithm is written once, in the headers of this folder, over the vocabulary that vector.h describes.
 * Each kernels_<isa>.c includes one vocabulary and then the algorithm, and so compiles it for that instruction set. */
#ifndef FAR_CPU_KERNELS_H
#define FAR_CPU_KERNELS_H

#include "cpu/job.h"
#include "cpu/plan.h"
#include "cpu/sparse_plan.h"

typedef struct far_cpu_kernel {
  const char *names[3]; /* By far_dtype. */
  /* One thread's scratch memory: a multiple of FAR_CPU_SCRATCH_ALIGNMENT. */
  size_t (*scratch_bytes)(const far_cpu_plan *plan);
  void (*run_task)(const far_cpu_plan *plan, const far_cpu_task *task, void *scratch);
  /* Runs after every task of a plan with partial results. NULL in a backward kernel. */
  void (*merge_splits)(const far_cpu_plan *plan, void *scratch);
  int64_t panel_rows; /* 0 in a kernel without panels. */
} far_cpu_kernel;

/* One of the two stages of sparse attention. See sparse_plan.h. */
typedef struct far_cpu_sparse_kernel {
  const char *names[3];
  size_t (*scratch_bytes)(const far_cpu_sparse_plan *plan);
  void (*run_task)(const void *plan, int64_t index, void *scratch);
} far_cpu_sparse_kernel;

#define FAR_CPU_KERNEL_NAMES(stem) {"cpu/" stem "_fp16", "cpu/" stem "_bf16", "cpu/" stem "_fp32"}

/* By far_cpu_method. */
extern const far_cpu_kernel far_cpu_kernels_portable[FAR_CPU_METHODS];
extern const far_cpu_sparse_kernel far_cpu_grouping_portable, far_cpu_sparse_portable, far_cpu_sparse_int8_portable;
extern const far_cpu_kernel far_cpu_int8_portable;
#if defined(__x86_64__)
extern const far_cpu_kernel far_cpu_kernels_avx2[FAR_CPU_METHODS], far_cpu_kernels_avx512[FAR_CPU_METHODS];
extern const far_cpu_kernel far_cpu_kernels_avx512_bf16[FAR_CPU_METHODS]; /* For bf16 only, and not for decoding. */
extern const far_cpu_sparse_kernel far_cpu_grouping_avx2, far_cpu_grouping_avx512;
extern const far_cpu_sparse_kernel far_cpu_sparse_avx2, far_cpu_sparse_avx512, far_cpu_sparse_avx512_bf16;
extern const far_cpu_kernel far_cpu_int8_avx512;
extern const far_cpu_sparse_kernel far_cpu_sparse_int8_avx512;
#endif

#endif
