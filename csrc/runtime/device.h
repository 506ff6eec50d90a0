/* An open device, and the kernels loaded on it so far. */
#ifndef FAR_RUNTIME_DEVICE_H
#define FAR_RUNTIME_DEVICE_H

#include "base/counters.h"
#include "plan/plan.h"

enum { FAR_DTYPE_COUNT = FAR_FLOAT32 + 1, FAR_TARGET_BYTES = 16 };

typedef struct far_kernel {
  far_function *_Atomic function; /* Set last, so that whoever sees it sees the counter too. */
  far_counter *counter;
} far_kernel;

typedef struct far_code_object {
  far_module *module;
  far_kernel kernels[FAR_ENTRY_COUNT];
} far_code_object;

struct far_device {
  far_gpu *gpu; /* NULL for the CPU, which uses no other field. */
  far_gpu_facts facts;
  far_code_object code_objects[FAR_DTYPE_COUNT][FAR_OBJECT_COUNT];
  char target[FAR_TARGET_BYTES];
  char directory[];
};

/* Loads the stage's kernel on its first use. The GPU must be current. A failure is not remembered. */
far_status far_device_kernel(far_device *device, const far_stage *stage, const far_kernel **kernel, far_error *error);

#endif
