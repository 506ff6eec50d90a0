// How the backward pass finds a row's probabilities again, from its scores and its LSE.
#pragma once

#include "common/softmax.h"

namespace far {

// Probabilities are this power of two larger for dV, as weights are in the forward pass. dP - delta is as much smaller,
// so dS is not scaled.
template <Dtype kDtype, bool kIsDkDv>
constexpr int kProbabilityExponent = kIsDkDv && kDtype == Dtype::fp16 ? 15 : 0;

// A row with no keys has an LSE of +inf, and needs no care.
FAR_DEVICE bool is_huge(float lse) { return __builtin_fabsf(lse) > FAR_HUGE_LSE && lse != kInfinity; }

// The probability is exp2((scaled score - pivot) * log2(e) + exponent).
struct LseParts {
  float pivot, exponent;
};

template <int kExponent>
FAR_DEVICE LseParts pivot_at_lse(float lse, float remainder) {
  return {lse, kExponent - remainder * kLog2e};
}

// With a pivot of 0, a plain kernel gets from a raw score to its exponent in one multiply-add.
template <int kExponent>
FAR_DEVICE LseParts pivot_if_huge(float lse, float remainder) {
  return is_huge(lse) ? pivot_at_lse<kExponent>(lse, remainder) : LseParts{0.0f, kExponent - lse * kLog2e};
}

// The raw score for which that multiply-add is right although there is a pivot. A caller's LSE may lack its last bits,
// so the probability is kept from exceeding 1.
template <int kExponent>
FAR_DEVICE float pivoted(float score, LseParts parts, float logit_scale, float inverse_scale) {
  const float logit = smaller(scaled_score(score, logit_scale) - parts.pivot, (kExponent - parts.exponent) * kLn2);
  return parts.pivot == 0.0f ? score : logit * inverse_scale;
}

// Whether a key has all of its row's weight. Unless the LSE has a gradient its dS is then 0, where the formula would
// leave delta's rounding error. That shows beside huge keys, and under dropout, which makes even such an output
// inexact.
template <int kExponent>
FAR_DEVICE bool is_sole_key(float probability) {
  return probability >= 1 << kExponent;
}

}  // namespace far
