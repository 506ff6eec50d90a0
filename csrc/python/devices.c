#include "python/devices.h"

#include <string.h>

#include "base/error.h"
#include "runtime/os.h"

enum { MOST_GPUS = 128 }; /* torch's device index is a signed byte. */
static far_device *devices[1 + MOST_GPUS];

static far_device **slot_of(int64_t index) { return index >= -1 && index < MOST_GPUS ? &devices[1 + index] : NULL; }

far_status far_open_torch_device(const far_device_info *info, far_error *error) {
  far_device **slot = slot_of(info->index);
  if (!slot) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "device index %d is out of range", info->index);
  return *slot ? FAR_OK : far_device_open(info, slot, error);
}

far_status far_find_torch_device(int64_t index, far_device **device, far_error *error) {
  *device = slot_of(index) ? *slot_of(index) : NULL;
  return *device ? FAR_OK : FAR_FAIL(error, FAR_RUNTIME_ERROR, "GPU %lld has not been opened", (long long)index);
}

/* Of libtorch's stable C shim. */
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, far_range_fn body, void *context);

static void run_on_torch_threads(int64_t count, far_range_fn body, void *context) {
  torch_parallel_for(0, count, 1, body, context);
}

far_parallel_for_fn far_torch_threads(void) { return torch_parallel_for ? run_on_torch_threads : NULL; }

void far_find_torch_threads(void) {
  far_library *library = far_os_find_loaded_library("torch_cpu");
  const far_symbol symbol = library ? far_os_find_symbol(library, "torch_parallel_for") : NULL;
  memcpy((void *)&torch_parallel_for, (const void *)&symbol, sizeof symbol);
}

void far_leave_torch_threads(void) { torch_parallel_for = NULL; }
