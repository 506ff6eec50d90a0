// The sums of the rounded weights in Hopper's forward loops, from a product with ones.
#pragma once

#include "common/softmax.h"

namespace far {

// Each lane gets the whole row's sum.
template <Dtype kDtype, int kBlocks>
FAR_DEVICE void add_rounded_weights(const far_forward_kernel_args &args, far_softmax_state (&states)[Matrix::kLaneRows],
                                    const Matrix::Operand (&weights)[kBlocks]) {
  if (!kSumsRoundedWeights<kDtype> || !args.out_remainder) return;
  constexpr u32 kOnes = 0x3f803f80;
  float sums[4] = {states[0].rounded_sum, 0.0f, states[1].rounded_sum, 0.0f};
  FAR_UNROLL for (int k = 0; k < kBlocks; k++) mma_16x8x16<Dtype::bf16>(sums, weights[k], kOnes, kOnes);
  states[0].rounded_sum = sums[0];
  states[1].rounded_sum = sums[2];
}

}  // namespace far
