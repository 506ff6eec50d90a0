// How a sparse call's summaries enter the softmax. See far_kernel_order.
#pragma once

#include "common/key_blocks.h"

namespace far {

// For a step of summaries: `bias` for those of the blocks that the tile skips, and -inf for the others.
class SummaryBiases {
  static constexpr int kBlockSummaries = FAR_SPARSE_KEYS / FAR_CLUSTER;
  static_assert(FAR_SPARSE_KEYS == kBlockSummaries * FAR_WORD_STEPS, "a step has one word of blocks");

 public:
  // `first_column`, the thread's, is a multiple of kBlockSummaries.
  template <class S>
  FAR_DEVICE SummaryBiases(const Work<S> &work, KeyBlock step, u32 first_column, float bias)
      : bits_(load_constant(&work.visits()[static_cast<u32>(step.key) / FAR_SPARSE_KEYS].masked) >>
              first_column / kBlockSummaries),
        bias_(bias) {}

  FAR_DEVICE float at(int further) const { return (bits_ >> further / kBlockSummaries & 1) != 0 ? bias_ : -kInfinity; }

 private:
  u32 bits_;
  float bias_;
};

}  // namespace far
