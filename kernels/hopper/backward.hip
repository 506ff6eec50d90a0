// Hopper's own backward pass, for plain problems with head sizes up to 128.
#include "common/entry.h"

#include "gradients/deltas.h"
#include "hopper/backward_loop.h"

namespace far {

constexpr far_hopper_backward_tile_set kTiles = built_entry(far_hopper_own_backward_tiles);

using Queries = HopperBackwardShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.queries, false>;
using Keys = HopperBackwardShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.keys, true>;

FAR_ENTRY(hopper_backward, deltas, FAR_ROW_KERNEL_THREADS, far_backward_kernel_args) { find_deltas<kBuiltDtype>(args); }

FAR_HOPPER_ENTRY(hopper_backward, queries_plain, Queries::kThreads) {
  begin_stage(&args);
  feed_and_consume<HopperBackwardLoop, Queries>(args);
  end_stage(&args);
}

FAR_HOPPER_ENTRY(hopper_backward, keys_plain, Keys::kThreads) {
  begin_stage(&args);
  feed_and_consume<HopperBackwardLoop, Keys>(args);
  end_stage(&args);
}

}  // namespace far
