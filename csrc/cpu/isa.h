/* Which instruction set a call may use. */
#ifndef FAR_CPU_ISA_H
#define FAR_CPU_ISA_H

#include "flash_attn_rocm.h"

/* Each includes the ones before it. */
typedef enum far_cpu_isa {
  FAR_CPU_PORTABLE,
  FAR_CPU_AVX2,        /* With FMA and F16C. */
  FAR_CPU_AVX512,      /* F, DQ, BW and VL. */
  FAR_CPU_AVX512_BF16, /* And VNNI. */
} far_cpu_isa;

/* The best that the processor and the operating system support, capped by FLASH_ATTN_ROCM_CPU_ISA as it is now. */
far_status far_cpu_choose_isa(far_cpu_isa *isa, far_error *error);

#endif
