/* The kernels on AVX-512, with fp32 products for every dtype. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include "cpu/vector_avx512.h"

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/grouping.h"
#include "cpu/panel_softmax.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_kernels_avx512[FAR_CPU_METHODS] = {
    DECODE_KERNEL("avx512"), [FAR_CPU_TILED] = TILED_KERNEL("forward_avx512"), BACKWARD_KERNEL("avx512")};
const far_cpu_sparse_kernel far_cpu_grouping_avx512 = GROUPING_KERNEL;
const far_cpu_sparse_kernel far_cpu_sparse_avx512 = SPARSE_KERNEL("sparse_avx512");
#endif
