/* The kernels on AVX2, with fp32 products for every dtype. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include "cpu/vector_avx2.h"

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/grouping.h"
#include "cpu/panel_softmax.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_kernels_avx2[FAR_CPU_METHODS] = {
    DECODE_KERNEL("avx2"), [FAR_CPU_TILED] = TILED_KERNEL("forward_avx2"), BACKWARD_KERNEL("avx2")};
const far_cpu_sparse_kernel far_cpu_grouping_avx2 = GROUPING_KERNEL;
const far_cpu_sparse_kernel far_cpu_sparse_avx2 = SPARSE_KERNEL("sparse_avx2");
#endif
