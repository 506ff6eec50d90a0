// Hopper's own loop for a few rows against many keys, contiguous or paged, with causal and window masks.
#include "common/entry.h"

#include "hopper/cluster_loop.h"

namespace far {

constexpr far_cluster_tile kTile = built_entry(far_hopper_cluster_tiles);

#define FAR_CLUSTER_ENTRY(entry, paged)                                                   \
  FAR_ENTRY(hopper_cluster, entry, kTile.waves *FAR_WAVE_SIZE, far_forward_kernel_args) { \
    release_next_kernel();                                                                \
    ClusterLoop<ClusterShape<kBuiltDtype, kTile, paged>>(args).run();                     \
  }

FAR_CLUSTER_ENTRY(decode, false)
FAR_CLUSTER_ENTRY(paged_decode, true)
FAR_ENTRY(hopper_cluster, merge, FAR_MERGE_THREADS, far_forward_kernel_args) { merge_splits<kBuiltDtype>(args); }

}  // namespace far
