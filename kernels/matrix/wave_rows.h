// One wave's rows in the forward matrix loops: the online softmax over its scores, and its outputs.
#pragma once

#include "common/finish_row.h"
#include "matrix/rounded_sums.h"
#include "matrix/wave_scores.h"

namespace far {

template <class S>
concept WaveRowsShape = WaveShape<S> && !S::kIsDkDv && requires(int block) {
  { S::first_channel(block) } -> Like<int>;  // Where a block of the wave's output starts.
};

template <WaveRowsShape S>
class WaveRows : public WaveScores<S> {
  using Base = WaveScores<S>;
  using Base::args_, Base::work_;
  template <class T>
  using PerRow = Base::template PerRow<T>;

 public:
  using Base::for_each_row, Base::for_each_score, Base::row_index;

  Matrix::Block out[S::kQueryBlocks][S::kChannelBlocks] = {};
  PerRow<far_softmax_state> states;  // A lane sums only its own columns.

  FAR_DEVICE WaveRows(const far_forward_kernel_args &args, const Work<S> &work)
      : Base(args, work),
        logit_scale_(args.logit_scale),
        out_remainder_(wants_rounded_sums<S::kDtype>(args) ? args.out_remainder : nullptr) {}

  FAR_DEVICE void begin() {
    const far_softmax_state state = no_keys_yet(work_.is_sound());
    for_each_row([&](int q, int r) { states[q][r] = state; });
  }

  // Over the running maximum and this lane's scores.
  FAR_DEVICE void find_maxima(PerRow<float> &maxima) {
    for_each_row([&](int q, int r) { maxima[q][r] = states[q][r].max; });
    for_each_score([&](float score, int q, int r, int) {
      maxima[q][r] = fast_max(maxima[q][r], score);
      return score;
    });
  }

  // Turns the scores into weights, relative to running maxima that follow `maxima`. Where one does, the output must
  // shrink(query block, lane row, factor).
  template <class Shrink>
  FAR_DEVICE void softmax(const PerRow<float> &maxima, Shrink shrink) {
    const float scale = logit_scale() * kLog2e;
    PerRow<float> pivots;
    bool any_follows = false;
    for_each_row([&](int q, int r) {
      pivots[q][r] = pivot(q, r);
      any_follows |= must_follow(maxima[q][r], pivots[q][r]);
    });
    if (kHeadroom == 0 || any_lane(any_follows)) {
      if constexpr (kHeadroom > 0) FAR_OPTIONAL_BRANCH();
      follow(maxima, pivots, shrink);
    }
    constexpr int kCopies = kHasRawScores ? 1 : kIssueWidth;  // Only a literal scale lets two multiply-adds pair.
    PerRow<Vector<float, kCopies>> copies;
    for_each_row([&](int q, int r) { copies[q][r] = spread<kCopies>(pivots[q][r]); });
    for_each_score([&](float score, int q, int r, int column) {
      return fast_exp2(exponent(score, copies[q][r][column % kCopies], scale));
    });
  }

  FAR_DEVICE void softmax(const PerRow<float> &maxima) {
    softmax(maxima, [&](int q, int r, float factor) { shrink_output(q, r, factor); });
  }

  FAR_DEVICE void shrink_output(int q, int r, float shrink) {
    const auto factor = spread<Matrix::kIssueWidth>(shrink);
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        if (Matrix::lane_row(e) == r) out[q][c][e] *= factor[e % Matrix::kIssueWidth];
      }
    }
  }

  // In chains that issue together. Pinning the weights and the sums puts each chain's in register banks of their own.
  FAR_DEVICE void add_up_weights() {
    PerRow<Spread> sums;
    if constexpr (kIssueWidth > 1) finish_product(Base::scores);
    for_each_row([&](int q, int r) {
      FAR_UNROLL for (int i = 0; i < kIssueWidth; i++) sums[q][r][i] = i == 0 ? states[q][r].sum : -0.0f;
    });
    for_each_score([&](float weight, int q, int r, int column) {
      sums[q][r][column % kIssueWidth] += weight;
      if (kIssueWidth > 1 && column % kIssueWidth == 1) {
        FAR_OPAQUE("v", sums[q][r]);
      }
      return weight;
    });
    for_each_row([&](int q, int r) {
      if constexpr (kIssueWidth > 1) {
        FAR_OPAQUE("v", sums[q][r]);
      }
      states[q][r].sum = sums[q][r][0];
      FAR_UNROLL for (int i = 1; i < kIssueWidth; i++) states[q][r].sum += sums[q][r][i];
    });
  }

  // Rounding to bf16 can share the sums' instructions, unless dropout must come between the two.
  static constexpr bool kPacksWhileAdding =
      S::kDtype == Dtype::bf16 && PacksWhileAdding<Matrix> && !has_options(S::kMode);

  template <class M = Matrix>
  FAR_DEVICE void add_up_and_pack_weights() {
    finish_product(Base::scores);
    M::keep_order();
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
      Vector<float, 2> sums = {states[q][0].sum, -0.0f};
      FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) words_[q][k] = M::add_and_pack(Base::scores[q][k], sums);
      states[q][0].sum = sums[0] + sums[1];
    }
  }

  // If kPacksWhileAdding, only after add_up_and_pack_weights().
  FAR_DEVICE Matrix::Packed packed_weights(int q, int k) const {
    if constexpr (kPacksWhileAdding) return words_[q][k];
    return Matrix::packed_weights<S::kDtype>(Base::scores[q][k]);
  }

  // In a loop that does not sum the second product's operands.
  FAR_DEVICE void sum_rounded_weights() {
    if (!kSumsRoundedWeights<S::kDtype> || !out_remainder_) [[likely]]
      return;
    FAR_OPTIONAL_BRANCH();
    if constexpr (SumsWeights<Matrix> && kSumsRoundedWeights<S::kDtype>) {
      FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
        FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
          add_rounded_weights<S::kDtype>(states[q], {Matrix::join(packed_weights(q, k))});
        }
      }
    } else {
      for_each_score([&](auto weight, int q, int r, int) {
        states[q][r].rounded_sum += bf16_weight(fresh(weight));
        return weight;
      });
    }
  }

  // Dropout, on weights that the sums already have.
  FAR_DEVICE void drop(int first_key) {
    if (!has_options(S::kMode) || !args_.dropout_seed) return;
    FAR_OPTIONAL_BRANCH();
    const int lane_key = fresh(first_key) + Matrix::first_column();
    PerRow<far_row_seed> seeds;
    for_each_row(
        [&](int q, int r) { seeds[q][r] = work_.dropout_seed(work_.row(fresh(row_index(q, r))).output_index(args_)); });
    for_each_score([&](float weight, int q, int r, int column) {
      return far_dropout_draw(seeds[q][r], lane_key + column) < args_.dropout_threshold ? 0.0f : weight;
    });
  }

  // `states` must hold whole sums by now.
  FAR_DEVICE void store() {
    for_each_row([&](int q, int r) {
      const int index = fresh(row_index(q, r));
      const int channels = work_.has_row(index) ? args_.value_head_size : 0;
      const bool stores_state = channels > 0 && S::first_channel(0) + Matrix::first_column() == 0;
      const Row row = work_.row(index);
      const float unfolding = undo_pivot_rounding(q, r);
      if (args_.splits == 1) {
        const auto finished = finish_row<S::kDtype>(args_, row.head, states[q][r]);
        store_output(q, r, row, channels, finished, unfolding);
        if (stores_state) finished.store_lse(args_, row.output_index(args_));
      } else {
        const i64 partial = row.output_index(args_) * args_.splits + work_.split;
        store_partial(q, r, args_.partial_out + partial * args_.value_head_size, channels, unfolding);
        if (stores_state) args_.partial_states[partial] = states[q][r];
      }
    });
  }

 private:
  // Instructions that issue together must read different register banks, so each gets a copy of a row's numbers.
  // The largest tiles have the registers for that only while they rescale.
  static constexpr bool kIsLarge = S::kQueryBlocks > 2 || S::kQueryBlocks *S::kChannelBlocks > 12 ||
                                   (S::kMode == Mode::key_mask && S::kQueryBlocks * S::kKeyBlocks >= 8);
  static constexpr bool kHasRoom = !kIsLarge || requires { requires S::kRowWaves == 2; };
  static constexpr int kIssueWidth = kHasRoom ? Matrix::kIssueWidth : 1;
  using Spread = Vector<float, kIssueWidth>;

  template <int kWidth = kIssueWidth>
  FAR_DEVICE static Vector<float, kWidth> spread(float value) {
    Vector<float, kWidth> copies;
    FAR_UNROLL for (int i = 0; i < kWidth; i++) copies[i] = value;
    if constexpr (kWidth > 1) {
      FAR_OPAQUE("v", copies);
    }
    return copies;
  }

  static constexpr bool kHasRawScores = S::kMode == Mode::plain || S::kMode == Mode::blocks || S::kMode == Mode::sparse;
  FAR_DEVICE float logit_scale() const { return kHasRawScores ? logit_scale_ : 1.0f; }

  // A row's maximum is folded into the multiply-add that scales a score, unless it is huge. Not so with options: under
  // dropout the backward pass knows a sole key by a weight of exactly 1.
  static constexpr bool kFolds = !has_options(S::kMode);
  static constexpr float kExponent = kWeightExponent<S::kDtype>;

  FAR_DEVICE float pivot(int q, int r) const {
    return kFolds ? __builtin_fmaf(states[q][r].max, -logit_scale() * kLog2e, kExponent) : states[q][r].max;
  }
  FAR_DEVICE static bool is_huge(float pivot) { return kFolds && __builtin_fabsf(pivot) > kLargestFolded; }
  FAR_DEVICE static float exponent(float score, float pivot, float scale) {
    if constexpr (kFolds) return __builtin_fmaf(score, scale, pivot);
    return kExponent == 0 ? (score - pivot) * scale : (score - pivot) * scale + kExponent;
  }

  // The rounding of a pivot scales all of its row's weights. That cancels in the output, but not in the LSE. So this
  // takes it out of the sums, and returns the factor that the sums of P V still need.
  FAR_DEVICE float undo_pivot_rounding(int q, int r) {
    if constexpr (!kFolds) return 1.0f;
    const float own = pivot(q, r), max = states[q][r].max;
    const float factor = is_huge(own) ? 1.0f : fast_exp2(kExponent - exponent(max, own, logit_scale() * kLog2e));
    states[q][r] = shrunk(states[q][r], max, factor);
    return factor;
  }

  FAR_DEVICE bool must_follow(float max, float pivot) const {
    return kHeadroom == 0 || exponent(max, pivot, logit_scale() * kLog2e) > kExponent + kHeadroom || is_huge(pivot);
  }

  // Each row decides for itself, so its bits do not depend on which others share its wave.
  template <class Shrink>
  FAR_DEVICE void follow(const PerRow<float> &maxima, PerRow<float> &pivots, Shrink shrink) {
    bool any_huge = false;
    for_each_row([&](int q, int r) {
      const float top = Matrix::row_max(maxima[q][r]), max = must_follow(top, pivots[q][r]) ? top : states[q][r].max;
      const float factor = weight(states[q][r].max, max, logit_scale());
      states[q][r] = shrunk(states[q][r], max, factor);
      shrink(q, r, factor);
      pivots[q][r] = pivot(q, r);
      any_huge |= is_huge(pivots[q][r]);
    });
    // Of a branch here, ptxas would make predicates on the usual path.
    if (!kFolds || (Matrix::kFetchesIntoRegisters && !any_lane(any_huge))) return;
    FAR_OPTIONAL_BRANCH();
    for_each_score(
        [&](float score, int q, int r, int) { return score - (is_huge(pivots[q][r]) ? states[q][r].max : 0.0f); });
    for_each_row([&](int q, int r) { pivots[q][r] = is_huge(pivots[q][r]) ? kExponent : pivots[q][r]; });
  }

  FAR_DEVICE void store_output(int q, int r, Row row, int channels, const FinishedRow<S::kDtype> &finished,
                               float unfolding) {
    const float factor = finished.output_scale(args_) * unfolding;
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        if (Matrix::lane_row(e) == r) out[q][c][e] = fresh(out[q][c][e] * factor);
      }
    }
    const auto store_blocks = [&](char *destination, auto pack_pair) {
      FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
        const int channel = S::first_channel(c);
        Matrix::store_row(destination + channel * kHalfBytes, out[q][c], r, channels - channel, pack_pair);
      }
    };
    if (args_.out_remainder) [[unlikely]] {  // First, or compilers hold the rounded row in registers for it.
      store_blocks(remainder_row(args_, row.output_index(args_)), finished.remainder_packer());
    }
    store_blocks(row.in(args_.out), [](float a, float b) { return pack<S::kDtype>(a, b); });
  }

  FAR_DEVICE void store_partial(int q, int r, float *destination, int channels, float factor) {
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      store_floats(destination, S::first_channel(c), out[q][c], r, channels, factor);
    }
  }

  Matrix::Packed words_[S::kQueryBlocks][S::kKeyBlocks];
  Held<float> logit_scale_;
  Held<char *> out_remainder_;  // Null unless rounded weights are summed.
};

}  // namespace far
