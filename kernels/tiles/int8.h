/* The workgroups of the 8-bit loop, which have FAR_INT8_ROWS rows. NVIDIA's were measured on sm_90. */
#pragma once

#include "abi/int8.h"

enum { FAR_NVIDIA_INT8_WAVES = 4, FAR_RDNA_INT8_WAVES = 8 };

/* Of LDS. With none, Q stays in registers. */
#define FAR_NVIDIA_INT8_QUERY_BYTES(head_size) ((head_size) > 64 ? FAR_INT8_ROWS * (head_size) : 0)
#define FAR_NVIDIA_INT8_LDS_BYTES(head_size) \
  (2 * FAR_INT8_STEP_BYTES(head_size) + FAR_NVIDIA_INT8_QUERY_BYTES(head_size))
