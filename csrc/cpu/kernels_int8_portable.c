/* 8-bit attention for any processor. It is slower than exact attention, so only FAR_INT8_ALWAYS runs it. */
#include "cpu/kernels.h"

#define BYTE_QUADS
#include "cpu/vector_portable.h"

#include "cpu/panel_bytes.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_int8_portable = TILED_KERNEL("int8_portable");
const far_cpu_sparse_kernel far_cpu_sparse_int8_portable = SPARSE_KERNEL("sparse_int8_portable");
