// The sums of the weights as the second product takes them, for the output's remainder.
//
// Rounding the weights scales a row's output by rounded_sum / sum. That is within the output's own rounding, but not
// the remainder's: where V has an offset, it would be most of delta's error. A unit that SumsWeights also puts into
// rounded_sum what its long sums of P V lose.
#pragma once

#include "common/softmax.h"

namespace far {

// fp16's rounding is left to the keys' centre, so it needs them only where a row may be long enough for that loss.
template <Dtype kDtype>
FAR_DEVICE bool wants_rounded_sums(const far_forward_kernel_args &args) {
  constexpr int kShortRow = 4096;
  return kSumsRoundedWeights<kDtype> && args.out_remainder && (kDtype == Dtype::bf16 || args.key_length > kShortRow);
}

// Adds blocks of weights to the states of a lane's two rows.
template <Dtype kDtype, int kBlocks, class M = Matrix>
FAR_DEVICE void add_rounded_weights(far_softmax_state (&states)[M::kLaneRows], const OperandOf<M> (&weights)[kBlocks]) {
  M::template add_weight_sums<kDtype>(weights, states[0].rounded_sum, states[1].rounded_sum);
}

// From a lane's sums to the row's.
template <Dtype kDtype, class M = Matrix>
FAR_DEVICE far_softmax_state whole_row(far_softmax_state lane) {
  const float sum = M::row_sum(lane.sum);
  if constexpr (!kSumsRoundedWeights<kDtype>) {
    return {lane.max, sum, 0.0f};
  } else if constexpr (SumsWeights<M>) {
    return {lane.max, sum, M::template weight_sum<kDtype>(lane.rounded_sum)};
  } else {
    return {lane.max, sum, M::row_sum(lane.rounded_sum)};
  }
}

}  // namespace far
