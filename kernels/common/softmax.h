// The scalar arithmetic of the online softmax. A weight is an element of P that is not yet divided by its row's sum.
#pragma once

#include "abi/args.h"
#include "common/elements.h"

namespace far {

// The maximum starts finite, so that a row whose keys are all masked never computes inf - inf. A sum that starts as
// NaN reaches the row's output and LSE through every merge.
FAR_DEVICE constexpr far_softmax_state no_keys_yet(bool is_sound = true) {
  return {.max = kLowest, .sum = is_sound ? 0.0f : kNan, .rounded_sum = 0.0f};
}

FAR_DEVICE far_softmax_state shrunk(far_softmax_state state, float max, float shrink) {
  return {max, state.sum * shrink, state.rounded_sum * shrink};
}

// Rounded on its own, as in the kernels with options: no compiler fuses this into a following sum. So all kernels agree
// on the last bit of a huge score.
FAR_DEVICE float scaled_score(float score, float logit_scale) { return __builtin_fmaf(score, logit_scale, 0.0f); }

// Subtracts before it scales: folding the maximum into one multiply-add would leave the largest weight infinite or
// zero at scores near 1e10.
FAR_DEVICE float weight(float score, float max, float logit_scale) {
  return fast_exp2((score - max) * (logit_scale * kLog2e));
}

// Up to this exponent that is safe: the rounding of the maximum then changes a weight by under 2^-15.
constexpr float kLargestFolded = 512.0f;

// A key's weight is this power of two larger, and with it the row's sum and output. That uses the top of fp16's range,
// so that small weights are not subnormal: gfx90a's matrix unit takes those as zero, and elsewhere they lose bits.
template <Dtype kDtype>
constexpr int kWeightExponent = kDtype == Dtype::fp16 ? 15 - kHeadroom : 0;

template <Dtype kDtype>
FAR_DEVICE float key_weight(float score, float max, float logit_scale) {
  if constexpr (kWeightExponent<kDtype> == 0) {
    return weight(score, max, logit_scale);
  } else {
    return fast_exp2((score - max) * (logit_scale * kLog2e) + kWeightExponent<kDtype>);
  }
}

// The exponential form cancels near zero, where a large softcap would magnify its error; the series takes over there.
FAR_DEVICE float hyperbolic_tangent(float x) {
  const float square = x * x;
  const float series = x + x * square * (-1.0f / 3 + square * (2.0f / 15));
  const float exponential = 1.0f - 2.0f * fast_reciprocal(fast_exp2(x * (2 * kLog2e)) + 1.0f);
  return square < 0.01f ? series : exponential;
}

}  // namespace far
