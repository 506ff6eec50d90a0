/* HIP and CUDA, as far as the launcher uses them. A launch is held to their limits and recorded; nothing runs. */
#include "stress.h"

launch launches[MOST_LAUNCHES];
int launch_count;

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra) {
  (void)stream;
  REQUIRE(function && !extra && grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1);
  REQUIRE(block_x > 0 && block_x <= 1024);
  REQUIRE(grid_x > 0 && grid_x <= INT32_MAX && (uint64_t)grid_x * block_x <= UINT32_MAX);
  if (launch_count == MOST_LAUNCHES) return 1;
  const far_forward_kernel_args *args = arguments[0];
  launches[launch_count++] = (launch){args->first_block, grid_x, block_x, shared_bytes};
  return 0;
}

int cuLaunchKernelEx(const void *config, void *function, void **arguments, void **extra) {
  const unsigned *n = config; /* The grid, the block and the shared bytes. */
  return hipModuleLaunchKernel(function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], NULL, arguments, extra);
}

/* The limits are those that cuda.h states. */
int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, uint64_t address, const uint64_t *lengths,
                           const uint64_t *strides, const uint32_t *box) {
  (void)type;
  REQUIRE((uintptr_t)map % 64 == 0 && address % 16 == 0 && rank <= 5 && box[0] * 2 == 128);
  for (uint32_t i = 0; i < rank; i++) {
    REQUIRE(lengths[i] >= 1 && lengths[i] <= UINT64_C(1) << 32 && box[i] >= 1 && box[i] <= 256);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < UINT64_C(1) << 40));
  }
  return 0;
}

int hipModuleLoadData(void **handle) {
  *handle = WANTED;
  return 0;
}

int hipGetDevice(int *index) { return *index = 0; }
const char *hipGetErrorString(void) { return "too many launches"; }
int hipInit(void) { return 0; }

#define LIKE(model) __attribute__((alias(#model))) __typeof__(model)
LIKE(hipModuleLaunchKernel) cuLaunchKernel;
LIKE(hipModuleLoadData) hipModuleGetFunction, cuModuleLoadData, cuModuleGetFunction, cuDevicePrimaryCtxRetain;
LIKE(hipGetDevice) cuDeviceGet;
LIKE(hipInit) hipSetDevice, hipGetLastError, hipModuleUnload, hipThreadExchangeStreamCaptureMode;
LIKE(hipInit) hipStreamIsCapturing, hipStreamQuery;
LIKE(hipInit) cuInit, cuModuleUnload, cuThreadExchangeStreamCaptureMode, cuDevicePrimaryCtxRelease_v2;
LIKE(hipInit) cuCtxPushCurrent_v2, cuCtxPopCurrent_v2, cuFuncSetAttribute, cuGetErrorString;
