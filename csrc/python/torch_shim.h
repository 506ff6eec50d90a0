/* libtorch's stable C shim, found in the library that Python has already loaded. Its own headers are C++.
 * Unless noted, a function returns 0 on success and exists since torch 2.7. */
#ifndef FAR_PYTHON_TORCH_SHIM_H
#define FAR_PYTHON_TORCH_SHIM_H

#include <stdbool.h>

#include "flash_attn_rocm.h"

typedef struct torch_tensor torch_tensor;
typedef struct torch_library torch_library;

/* One argument of a boxed op: an owned tensor handle, an int64, a double or a bool, in the low bytes. */
typedef uint64_t torch_value;
typedef void (*torch_boxed_fn)(torch_value *stack, uint64_t arguments, uint64_t results);

typedef struct torch_shim {
  int32_t (*get_data_ptr)(torch_tensor *tensor, void **data);
  int32_t (*get_storage_offset)(torch_tensor *tensor, int64_t *elements);
  int32_t (*get_dim)(torch_tensor *tensor, int64_t *rank);
  int32_t (*get_sizes)(torch_tensor *tensor, int64_t **sizes);
  int32_t (*get_strides)(torch_tensor *tensor, int64_t **strides);
  int32_t (*get_dtype)(torch_tensor *tensor, int32_t *dtype);
  int32_t (*get_device_type)(torch_tensor *tensor, int32_t *type);
  int32_t (*get_device_index)(torch_tensor *tensor, int32_t *index);
  int32_t (*delete_tensor_object)(torch_tensor *tensor);

  /* These return torch's constants. */
  int32_t (*dtype_float16)(void);
  int32_t (*dtype_bfloat16)(void);
  int32_t (*dtype_float32)(void);
  int32_t (*dtype_bool)(void);
  int32_t (*dtype_int32)(void);
  int32_t (*dtype_int64)(void);
  int32_t (*device_type_cpu)(void);

  int32_t (*library_init_fragment)(const char *space, const char *file, uint32_t line, torch_library **library);
  int32_t (*library_init_impl)(const char *space, const char *key, const char *file, uint32_t line,
                               torch_library **library);
  int32_t (*library_def)(torch_library *library, const char *schema);
  int32_t (*library_impl)(torch_library *library, const char *name, torch_boxed_fn function);

  /* Throws a C++ exception through its caller, which must hold nothing by then. */
  void (*check)(bool condition, const char *function, const char *file, uint32_t line, const char *message);

  /* NULL before torch 2.10. */
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, far_range_fn body, void *context);
} torch_shim;

extern torch_shim far_torch;

far_status far_load_torch_shim(far_error *error);

#endif
