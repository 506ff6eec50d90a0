/* 8-bit attention on AVX-512 with VNNI. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#define BYTE_QUADS
#include "cpu/vector_avx512.h"

#include "cpu/panel_bytes.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_int8_avx512 = TILED_KERNEL("int8_avx512");
const far_cpu_sparse_kernel far_cpu_sparse_int8_avx512 = SPARSE_KERNEL("sparse_int8_avx512");
#endif
