// What takes a mask's place in the sparse matrix loop.
#pragma once

#include "common/summaries.h"
#include "matrix/key_mask.h"

namespace far {

template <class S>
class SummaryMask {
 public:
  static constexpr int kBytes = KeyMask<S>::kBytes;  // Unused, but one formula sizes NVIDIA's LDS.

  FAR_DEVICE SummaryMask(const far_forward_kernel_args &args, const Work<S> &work, char *)
      : work_(work), summary_keys_(args.order.summary_keys), logit_scale_(args.logit_scale) {}

  FAR_DEVICE static void fetch(KeyBlock) {}
  FAR_DEVICE static void commit(KeyBlock) {}

  // The scores stay raw.
  FAR_DEVICE void apply(WaveScores<S> &wave, KeyBlock block) const {
    if (block.key >= summary_keys_) return;
    FAR_OPTIONAL_BRANCH();
    const float bias = FAR_LOG_CLUSTER * fast_reciprocal(fresh<float>(logit_scale_));
    const SummaryBiases biases(work_, block, fresh(Matrix::first_column()), bias);
    wave.for_each_score([&](float score, int, int, int column) { return score + biases.at(column); });
  }

 private:
  const Work<S> work_;
  Held<int> summary_keys_;
  Held<float> logit_scale_;
};

}  // namespace far
