#include "cpu/job.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "cpu/spans.h"
#include "runtime/os.h"

/* Elements multiplied that repay waking a pool's thread, and starting a new one. */
enum { WORK_PER_POOL_THREAD = 256 * 1024, WORK_PER_NEW_THREAD = 2048 * 1024 };

#if defined(__x86_64__)
#include <xmmintrin.h>

/* Rounds to nearest, masks exceptions and flushes denormals, which are slow and arise from every tiny probability.
 * Each thread sets the whole mode, so a result does not depend on what its thread had before. */
static unsigned enter_float_mode(void) {
  const unsigned denormals_are_zero = 0x40, previous = _mm_getcsr();
  _mm_setcsr(_MM_ROUND_NEAREST | _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | denormals_are_zero);
  return previous;
}
static void leave_float_mode(unsigned previous) { _mm_setcsr(previous); }
#else
static unsigned enter_float_mode(void) { return 0; }
static void leave_float_mode(unsigned previous) { (void)previous; }
#endif

int64_t far_cpu_worthwhile_threads(const far_forward_args *args, double work) {
  const double threads = work / (args->parallel_for ? WORK_PER_POOL_THREAD : WORK_PER_NEW_THREAD);
  return threads < (double)args->threads ? max_of((int64_t)threads, 1) : args->threads;
}

typedef struct running_job {
  const far_cpu_job *job;
  char *scratch; /* [threads, scratch_bytes] */
  _Atomic int64_t next_task;
} running_job;

/* A pool's ranges are static while tasks differ in cost, so a range only names the scratch memory to use. */
static void run_tasks(int64_t first_thread, int64_t end_thread, void *context) {
  if (first_thread >= end_thread) return;
  running_job *shared = context;
  const far_cpu_job *job = shared->job;
  void *scratch = shared->scratch + (size_t)first_thread * job->scratch_bytes;
  const unsigned previous_mode = enter_float_mode();
  for (;;) {
    const int64_t index = atomic_fetch_add_explicit(&shared->next_task, 1, memory_order_relaxed);
    if (index >= job->tasks) break;
    job->run_task(job->context, index, scratch);
  }
  leave_float_mode(previous_mode);
}

far_status far_cpu_run_job(const far_cpu_job *job, far_error *error) {
  if (job->tasks == 0) return FAR_OK;
  const int64_t threads = min_of(job->threads, job->tasks);
  const size_t bytes = FAR_CPU_SCRATCH_ALIGNMENT + (size_t)threads * job->scratch_bytes;
  char *memory = malloc(bytes);
  if (!memory) {
    return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "cannot allocate %llu bytes of scratch memory for %lld CPU threads",
                    (unsigned long long)bytes, (long long)threads);
  }
  running_job shared = {.job = job, .scratch = memory + -(uintptr_t)memory % FAR_CPU_SCRATCH_ALIGNMENT};
  if (threads == 1) {
    run_tasks(0, 1, &shared);
  } else if (job->parallel_for) {
    job->parallel_for(threads, run_tasks, &shared);
  } else {
    far_os_run_threads(threads, run_tasks, &shared);
  }
  if (job->finish) {
    const unsigned previous_mode = enter_float_mode();
    job->finish(job->context, shared.scratch);
    leave_float_mode(previous_mode);
  }
  free(memory);
  return FAR_OK;
}

far_status far_cpu_out_of_memory(size_t bytes, const char *purpose, far_error *error) {
  return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "cannot allocate %llu bytes for %s on the CPU", (unsigned long long)bytes,
                  purpose);
}
