#include "python/torch_shim.h"

#include <string.h>

#include "base/error.h"
#include "runtime/os.h"

torch_shim far_torch;

static bool bind_function(far_library *library, const char *name, void *slot) {
  const far_symbol symbol = far_os_find_symbol(library, name);
  memcpy(slot, (const void *)&symbol, sizeof symbol);
  return symbol != NULL;
}

#define REQUIRED(field) {"aoti_torch_" #field, (void *)&far_torch.field}

far_status far_load_torch_shim(far_error *error) {
  static const struct {
    const char *name;
    void *slot;
  } required[] = {
      REQUIRED(get_data_ptr),    REQUIRED(get_storage_offset),    REQUIRED(get_dim),
      REQUIRED(get_sizes),       REQUIRED(get_strides),           REQUIRED(get_dtype),
      REQUIRED(get_device_type), REQUIRED(get_device_index),      REQUIRED(delete_tensor_object),
      REQUIRED(dtype_float16),   REQUIRED(dtype_bfloat16),        REQUIRED(dtype_float32),
      REQUIRED(dtype_bool),      REQUIRED(dtype_int32),           REQUIRED(dtype_int64),
      REQUIRED(device_type_cpu), REQUIRED(library_init_fragment), REQUIRED(library_init_impl),
      REQUIRED(library_def),     REQUIRED(library_impl),          REQUIRED(check),
  };
  far_library *library = far_os_find_loaded_library("torch_cpu");
  if (!library) return FAR_FAIL(error, FAR_RUNTIME_ERROR, "libtorch is not loaded; import torch first");
  for (size_t i = 0; i < sizeof required / sizeof *required; i++) {
    if (!bind_function(library, required[i].name, required[i].slot)) {
      return FAR_FAIL(error, FAR_RUNTIME_ERROR, "this torch lacks %s; 2.7 or later is needed", required[i].name);
    }
  }
  bind_function(library, "torch_parallel_for", (void *)&far_torch.parallel_for);
  return FAR_OK;
}
