/* What the parts of the stand-in HIP library share. One kernel runs at a time, on the caller's thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi/int8.h"
#include "primitives.h"

enum { SIM_MOST_LANES = 64, SIM_MOST_THREADS = 1024, SIM_STACK_BYTES = 128 * 1024 };

typedef struct sim_range {
  uintptr_t start;
  size_t bytes;
} sim_range;

typedef struct sim_module {
  void *library;
  int file, device;
  unsigned lanes;
  bool matrix_unit_flushes; /* Takes subnormal inputs as zero. */
  sim_range constants;
  sim_range lds[32]; /* Its FAR_LDS variables. */
  size_t lds_count;
} sim_module;

/* Passed on the stack, where a kernel finds the member that it takes. */
typedef union sim_args {
  far_forward_kernel_args forward;
  far_backward_kernel_args backward;
  far_append_kernel_args append;
  far_survey_kernel_args survey;
  far_sparse_kernel_args sparse;
  far_int8_kernel_args int8;
} sim_args;

typedef struct sim_kernel {
  const sim_module *module;
  void (*entry)(sim_args);
  unsigned threads;
  char name[96]; /* <target>/<symbol> */
} sim_kernel;

/* ---- workgroup.c ---- */

extern char *sim_stack; /* The running thread's. */

bool sim_matrix_unit_flushes(void);

/* Runs the workgroups from `first` to just before `end`. Returns NULL, or what went wrong. */
const char *sim_run(const sim_kernel *kernel, unsigned first, unsigned end, const sim_args *args);

/* Names the calls that led here. Kernels are built without optimisation, so that is one path through the source. */
uintptr_t sim_place(void);

/* Abandons the launch. */
__attribute__((noreturn, format(printf, 1, 2))) void sim_fault(const char *format, ...);

/* Returns once all lanes have called it. In between, `instruction` runs once, on everyone's operands. */
typedef void sim_instruction(void *const operands[]);
void sim_execute(sim_instruction *instruction, void *operands);

/* ---- memory.c ---- */

void *sim_allocate(int device, size_t bytes);
bool sim_free(void *start);
bool sim_is_allocated(const void *start, size_t bytes);

void sim_start_workgroup(const sim_module *module);
void sim_pass_barrier(void);
