/* One face for HIP's module API and CUDA's driver API, both found at run time. */
#ifndef FAR_RUNTIME_GPU_H
#define FAR_RUNTIME_GPU_H

#include <stdbool.h>

#include "flash_attn_rocm.h"

typedef enum far_platform { FAR_HIP, FAR_CUDA } far_platform;

typedef struct far_gpu far_gpu;
typedef struct far_module far_module;
typedef struct far_function far_function;

/* `library_path` may be NULL, for the runtime that the process has already loaded. */
far_status far_gpu_open(far_platform platform, const char *library_path, int index, far_gpu **gpu, far_error *error);
void far_gpu_close(far_gpu *gpu);

/* Makes the GPU current in this thread, and puts the caller's choice back. The calls below go between the two. */
far_status far_gpu_enter(const far_gpu *gpu, int *previous, far_error *error);
far_status far_gpu_leave(const far_gpu *gpu, int previous, far_error *error);

/* Safe during graph capture. */
far_status far_gpu_load_module(const far_gpu *gpu, const char *path, far_module **module, far_error *error);
void far_gpu_unload_module(const far_gpu *gpu, far_module *module);
far_status far_gpu_find_function(const far_gpu *gpu, const far_module *module, const char *name, uint32_t shared_bytes,
                                 far_function **function, far_error *error);

/* A one-dimensional grid of a kernel that takes one struct by value. */
typedef struct far_launch {
  uint32_t blocks, threads, shared_bytes;
  void *stream;
  void *argument;
  uint32_t cluster;  /* CUDA: unless 0, the blocks in each cluster. */
  bool starts_early; /* CUDA: as soon as the kernel before it allows. */
} far_launch;

far_status far_gpu_launch(const far_gpu *gpu, far_function *function, const far_launch *launch, far_error *error);

/* Hands the stream's launches to the GPU, without waiting. On Windows, HIP would otherwise gather up to 256 in one
 * submission, however long they take. Does nothing during a capture. */
far_status far_gpu_submit(const far_gpu *gpu, void *stream, far_error *error);

/* CUDA, for TMA: a tensor of 16-bit elements with five axes, the first dense, and the part of it that one copy moves.
 */
typedef struct far_tensor_box {
  void *data;
  uint64_t lengths[5], strides[4]; /* Strides count bytes. */
  uint32_t box[5];
} far_tensor_box;

/* Fills `count` tensor maps of 128 bytes, which are aligned to 64. It selects the GPU itself. */
far_status far_gpu_map_tensors(const far_gpu *gpu, const far_tensor_box *boxes, int count, void *maps,
                               far_error *error);

#endif
