// The forward pass on a matrix unit, for head sizes above 256. FAR_HEAD_SIZE is V's.
#include "common/entry.h"

#include "common/merge_splits.h"
#include "matrix/wide_loop.h"

namespace far {

constexpr far_wide_tile kTile = built_entry(kFamilyWideTiles);
using Plain = WideShape<kBuiltDtype, kTile, Mode::plain>;
using General = WideShape<kBuiltDtype, kTile, Mode::general>;

FAR_LOOP_ENTRY(wide, plain, WideLoop, Plain)
FAR_LOOP_ENTRY(wide, general, Skipping<WideLoop>::Loop, General)
FAR_ENTRY(wide, merge, FAR_MERGE_THREADS, far_forward_kernel_args) { merge_splits<kBuiltDtype>(args); }

}  // namespace far
