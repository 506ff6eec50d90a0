// The end of a row's softmax, which every forward epilogue goes through.
#pragma once

#include "common/softmax.h"

namespace far {

FAR_DEVICE char *remainder_row(const far_forward_kernel_args &args, i64 output_index) {
  return args.out_remainder + output_index * args.value_head_size * kHalfBytes;
}

// What follows from a row's final state. A row with no keys gives zeros, and an LSE of +inf. Each result is computed
// where it is asked for, since most lanes store no LSE and most calls no remainder.
template <Dtype kDtype>
struct FinishedRow {
  far_softmax_state keys;       // The sums of P V are relative to its maximum.
  float max, logit_scale, sum;  // The same for the whole softmax.
  float shrink;                 // From the first maximum to the second.

  // Takes the sums of P V to the output.
  FAR_DEVICE float output_scale(const far_forward_kernel_args &args) const {
    return sum == 0.0f ? 0.0f : args.kept_scale * fast_reciprocal(sum) * shrink;
  }

  FAR_DEVICE void store_lse(const far_forward_kernel_args &args, i64 output_index) const {
    if (!args.lse) return;
    const float log_sum = fast_log2(sum / (1 << kWeightExponent<kDtype>)) * kLn2;
    const float lse = __builtin_fmaf(max, logit_scale, log_sum);
    const float remainder = scaled_score(max, logit_scale) - lse + log_sum;
    args.lse[output_index] = sum == 0.0f ? kInfinity : lse;
    if (args.lse_remainder) args.lse_remainder[output_index] = sum == 0.0f ? 0.0f : remainder;
  }

  // Packs the remainders of two channels of the output.
  FAR_DEVICE auto remainder_packer() const {
    // Beside one heavy key, the weights' sum loses what values of mixed signs do not. In fp16 that would show.
    constexpr float kLeastSum = kDtype == Dtype::fp16 ? 16 << kWeightExponent<kDtype> : 0;
    const bool is_known = kSumsRoundedWeights<kDtype> && keys.rounded_sum > kLeastSum;
    const float gain = is_known ? (keys.sum - keys.rounded_sum) * fast_reciprocal(keys.rounded_sum) : 0.0f;
    return [gain](float first, float second) {
      const Vector<float, 2> lost = remainders<kDtype>(first, second);
      if constexpr (!kSumsRoundedWeights<kDtype>) return pack<kDtype>(lost[0], lost[1]);
      return pack<kDtype>(lost[0] + gain * first, lost[1] + gain * second);
    };
  }
};

// For a kernel that declares no sinks.
template <Dtype kDtype>
FAR_DEVICE FinishedRow<kDtype> finish_keys(const far_forward_kernel_args &args, far_softmax_state keys) {
  return {keys, keys.max, args.logit_scale, keys.sum, 1.0f};
}

// `keys` covers all of the row's keys, in all lanes and splits; a partial result never comes here. So whatever enters
// a row's softmax once, beside its keys, belongs in this function alone.
template <Dtype kDtype>
FAR_DEVICE FinishedRow<kDtype> finish_row(const far_forward_kernel_args &args, int query_head, far_softmax_state keys) {
  if (!args.sinks) [[likely]]
    return finish_keys<kDtype>(args, keys);
  const float sink = args.sinks[query_head], keys_max = scaled_score(keys.max, args.logit_scale);
  const float max = larger(larger(kLowest, keys_max), sink);
  const float shrink = keys.sum == 0.0f ? 0.0f : weight(keys_max, max, 1.0f);
  return {keys, max, 1.0f, keys.sum * shrink + key_weight<kDtype>(sink, max, 1.0f), shrink};
}

}  // namespace far
