// The stages of a sparse call that need no matrix unit. In order, a call runs begin, landmarks, project, a split for
// each level, gather, route and attend. In 8 bits it runs summarise for gather, and kernels/int8/ for attend.
#pragma once

#include "sparse/begin.h"
#include "sparse/gather.h"
#include "sparse/route.h"
#include "sparse/split.h"

#define FAR_SPLIT_ENTRY(source, entry, waves) \
  FAR_ENTRY(source, entry, (waves) * FAR_WAVE_SIZE, far_sparse_kernel_args) { Split<waves>(FAR_IN_PLACE(args)).run(); }

#define FAR_SPARSE_ENTRIES(source)                                                                         \
  FAR_ENTRY(source, begin, FAR_BEGIN_THREADS, far_sparse_kernel_args) { begin_order(FAR_IN_PLACE(args)); } \
  FAR_ENTRY(source, landmarks, FAR_ROW_KERNEL_THREADS, far_sparse_kernel_args) {                           \
    find_landmarks<kBuiltDtype, FAR_HEAD_SIZE>(FAR_IN_PLACE(args));                                        \
  }                                                                                                        \
  FAR_SPLIT_ENTRY(source, large_split, FAR_LARGE_SPLIT_WAVES * 32 / FAR_WAVE_SIZE)                         \
  FAR_SPLIT_ENTRY(source, split, FAR_SPLIT_WAVES)                                                          \
  FAR_SPLIT_ENTRY(source, small_split, 1)                                                                  \
  FAR_ENTRY(source, gather, FAR_ROW_KERNEL_THREADS, far_sparse_kernel_args) {                              \
    Gather<kBuiltDtype, FAR_HEAD_SIZE, true>(FAR_IN_PLACE(args)).run();                                    \
  }                                                                                                        \
  FAR_ENTRY(source, summarise, FAR_ROW_KERNEL_THREADS, far_sparse_kernel_args) {                           \
    Gather<kBuiltDtype, FAR_HEAD_SIZE, false>(FAR_IN_PLACE(args)).run();                                   \
  }                                                                                                        \
  FAR_ENTRY(source, route, FAR_ROUTE_THREADS, far_sparse_kernel_args) {                                    \
    Route<kBuiltDtype, FAR_HEAD_SIZE>(FAR_IN_PLACE(args)).run();                                           \
  }
