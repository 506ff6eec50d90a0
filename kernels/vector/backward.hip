// The backward pass on the vector unit: fp32 everywhere, and every dtype on GPUs without a matrix unit.
#include "common/entry.h"

#include "gradients/deltas.h"
#include "gradients/merge.h"
#include "tiles/vector.h"
#include "vector/backward_loop.h"

namespace far {

constexpr far_vector_backward_tile_set kTiles = built_entry(far_vector_backward_tiles);
using Queries = VectorShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.queries, Mode::general, false>;
using Keys = VectorShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.keys, Mode::general, true>;

FAR_ENTRY(vector_backward, deltas, FAR_ROW_KERNEL_THREADS, far_backward_kernel_args) { find_deltas<kBuiltDtype>(args); }
FAR_LOOP_ENTRY(vector_backward, queries_general, VectorBackwardLoop, Queries)
FAR_LOOP_ENTRY(vector_backward, keys_general, VectorBackwardLoop, Keys)
FAR_ENTRY(vector_backward, merge, FAR_MERGE_THREADS, far_backward_kernel_args) { merge_gradients<kBuiltDtype>(args); }

}  // namespace far
