/* The kernels for any processor. */
#include "cpu/kernels.h"

#include "cpu/vector_portable.h"

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/grouping.h"
#include "cpu/panel_softmax.h"
#include "cpu/sparse.h"
#include "cpu/tiled.h"

const far_cpu_kernel far_cpu_kernels_portable[FAR_CPU_METHODS] = {
    DECODE_KERNEL("portable"), [FAR_CPU_TILED] = TILED_KERNEL("forward_portable"), BACKWARD_KERNEL("portable")};
const far_cpu_sparse_kernel far_cpu_grouping_portable = GROUPING_KERNEL;
const far_cpu_sparse_kernel far_cpu_sparse_portable = SPARSE_KERNEL("sparse_portable");
