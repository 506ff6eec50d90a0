/* The tiled, sparse and backward kernels on AVX-512 with the BF16 extension, whose dot product does twice the work of
 * an fp32 one. */
#include "cpu/kernels.h"

#if defined(__x86_64__)
#define BF16_PAIRS
#include "cpu/vector_avx512.h"

#include "cpu/backward.h"
#include "cpu/panel_softmax.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_kernels_avx512_bf16[FAR_CPU_METHODS] = {[FAR_CPU_TILED] = TILED_KERNEL("forward_avx512"),
                                                                     BACKWARD_KERNEL("avx512")};
const far_cpu_sparse_kernel far_cpu_sparse_avx512_bf16 = SPARSE_KERNEL("sparse_avx512");
#endif
