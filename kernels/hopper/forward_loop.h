// The forward pass on Hopper's asynchronous matrix unit. A consumer starts a step's scores together with the previous
// step's share of the output, and takes the softmax while that runs; so does it across the end of a piece. Consumers
// start their products in turn, so that one's softmax also runs beside another's products.
#pragma once

#include "common/finish_row.h"
#include "common/mask.h"
#include "hopper/softmax.h"
#include "matrix/rounded_sums.h"

namespace far {

template <Dtype dtype, int head_size, far_hopper_tile tile>
struct HopperForwardShape : HopperShape<dtype, head_size, tile> {
  static constexpr bool kIsDkDv = false;
  static constexpr int kStationaryOperands = 1, kMaps = FAR_MAP_RESULT + 1;

  // Each key's bias, from a mask that is the same for all of a piece's rows.
  struct Scalars {
    static constexpr int kCount = 1;
    FAR_DEVICE static bool exist(const far_hopper_kernel_args &args) { return args.problem.mask.kind != FAR_NO_MASK; }

    template <int kLaneKeys, class KeyOf>
    FAR_DEVICE static void find(const far_hopper_kernel_args &args, const far_piece &piece, int,
                                Vector<float, kCount> (&found)[kLaneKeys], KeyOf key_of) {
      const char *row = Row{piece.batch, 0, piece.head}.in(args.problem.mask);
      with_mask_element(args.problem.mask.kind, [&](auto element) {
        using Element = decltype(element);
        FAR_UNROLL for (int i = 0; i < kLaneKeys; i++) {
          found[i][0] = mask_bias<dtype, Element>(read_mask<Element>(args.problem, row, key_of(i)));
        }
      });
    }
  };
};

template <class S>
class HopperLoop : Consumer<S> {
  using Base = Consumer<S>;
  using Base::args_, Base::feed_, Base::wave_, Base::piece_, Base::key_, Base::key_end_, Base::row_index;
  using States = far_softmax_state[Matrix::kLaneRows];
  enum { kOfKeys, kOfValues };  // The streamed operands.

  // A single buffer must take the next piece's Q at once, so the output then leaves from registers.
  static constexpr bool kStagesOutput = S::kStationaryBuffers > 1;

 public:
  using Base::Base;

  FAR_DEVICE void run() {
    if (consumer() == S::kConsumers - 1) pass_turn();
    begin_piece();
    score();
    pass_turn();
    finish_scores<0>();
    mask();
    softmax();
    round_weights();

    for (;;) {
      const States finished = {softmax_.states[0], softmax_.states[1]};
      const bool is_new = (key_ += S::kKeys) >= key_end_;
      if (is_new) {
        Base::release_staged();
        if (!feed_.await_piece(++piece_)) break;
        begin_piece();
      }

      score();
      accumulate();
      pass_turn();

      finish_scores<1>();
      mask();
      softmax();
      Base::release_staged();

      finish_accumulating();
      if (is_new) {
        store(finished);
      } else {
        softmax_.rescale(out_);
      }
      round_weights();
    }

    accumulate();
    finish_accumulating();
    store(softmax_.states);
    Base::release_staged();
  }

 private:
  FAR_DEVICE void begin_piece() {
    Base::begin_piece();
    softmax_.restart();
  }

  FAR_DEVICE void score() {
    feed_.streamed_rings[kOfKeys].await(key_stage_);
    await_turn();
    Base::multiply(scores_, kOfKeys, key_stage_);
  }

  template <int kLater>
  FAR_DEVICE void finish_scores() {
    await_products<kLater>(scores_);
    feed_.streamed_rings[kOfKeys].release_for_wave(key_stage_);
    if (!kStagesOutput && key_ + S::kKeys >= key_end_) Base::release_stationary(piece_);
  }

  FAR_DEVICE void mask() {
    if (S::Scalars::exist(args_)) {
      feed_.scalar_ring.await(key_stage_);
      for_each_element(scores_, [&](float &score, int, int column) {
        score = scaled_score(score, args_.problem.score_scale) + Base::scalar(key_stage_, 0, column);
      });
      feed_.scalar_ring.release(key_stage_);
    }
    Base::mask_edges(scores_);
    key_stage_.advance();
  }

  FAR_DEVICE void softmax() { softmax_.weigh(scores_, args_.problem.logit_scale); }

  FAR_DEVICE void round_weights() {
    Base::round_into(weights_, scores_);
    if (wants_rounded_sums<S::kDtype>(args_.problem)) add_rounded_weights<S::kDtype>(softmax_.states, weights_);
  }

  FAR_DEVICE void accumulate() {
    feed_.streamed_rings[kOfValues].await(value_stage_);
    Base::accumulate(out_, weights_, kOfValues, value_stage_, has_sums_);
    has_sums_ = true;
  }

  FAR_DEVICE void finish_accumulating() {
    await_products<0>(out_);
    feed_.streamed_rings[kOfValues].release_for_wave(value_stage_);
    value_stage_.advance();
  }

  FAR_DEVICE int consumer() const { return wave_ / kGroupWaves; }
  FAR_DEVICE void await_turn() {
    if constexpr (S::kConsumers > 1) await_signal(1 + consumer());
  }
  FAR_DEVICE void pass_turn() {
    if constexpr (S::kConsumers > 1) send_signal(consumer() == S::kConsumers - 1 ? 1 : 2 + consumer());
  }

  // ---- The results of the piece before this one ----

  FAR_DEVICE void store(const States &lane_states) {
    const far_forward_kernel_args &problem = args_.problem;
    const far_piece &piece = feed_.piece(piece_ - 1);
    const bool is_whole = uniform_in_wave(piece.partial) == FAR_WHOLE_TILE;
    States states = {lane_states[0], lane_states[1]};
    float factors[Matrix::kLaneRows];
    const auto finished = [&](int r) { return finish_keys<S::kDtype>(problem, states[r]); };
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      if (!piece.is_sound) states[r].sum = kNan;
      states[r] = whole_row<S::kDtype>(states[r]);
      factors[r] = finished(r).output_scale(problem);
    }
    if (is_whole) for_each_element(out_, [&](float &sum, int r, int) { sum *= factors[r]; });
    if (kStagesOutput && is_whole) Base::stage_result(piece_ - 1, 0, out_);

    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const Row row = row_of(args_, piece, row_index(r));
      const bool exists = row.token < piece.token_end;
      if (is_whole) {
        const int channels = exists ? problem.value_head_size : 0;
        if (problem.out_remainder) [[unlikely]] {  // First, as in WaveRows.
          store_row(remainder_row(problem, row.output_index(problem)), r, channels, finished(r).remainder_packer());
        }
        if constexpr (!kStagesOutput)
          store_row(row.in(problem.out), r, channels, [](float a, float b) { return pack<S::kDtype>(a, b); });
        if (exists && Matrix::first_column() == 0) finished(r).store_lse(problem, row.output_index(problem));
      } else if (exists) {
        store_partial(piece.partial * S::kRows + row_index(r), r, states[r]);
      }
    }
    feed_.release_piece(piece_ - 1);
    Base::holds_result_ = kStagesOutput;
    has_sums_ = false;
  }

  template <class PackPair>
  FAR_DEVICE void store_row(char *row, int r, int channels, PackPair pack_pair) {
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      Matrix::store_row(row + c * FAR_BLOCK * kHalfBytes, out_[c], r, channels - c * FAR_BLOCK, pack_pair);
    }
  }

  FAR_DEVICE void store_partial(u32 partial, int r, far_softmax_state state) {
    float *destination = args_.problem.partial_out + partial * S::kHeadSize + Matrix::first_column();
    FAR_UNROLL for (int i = 0; i < 2 * S::kChannelBlocks; i++) {
      const int e = i % 2 * 4 + 2 * r;
      store_as(destination + i * FAR_BLOCK / 2, Vector<float, 2>{out_[i / 2][e], out_[i / 2][e + 1]});
    }
    if (Matrix::first_column() == 0) args_.problem.partial_states[partial] = state;
  }

  Base::Stage key_stage_, value_stage_;
  bool has_sums_ = false;
  HopperSoftmax<S> softmax_;
  Base::Scores scores_ = {};
  Base::Weights weights_;
  Base::Sums out_ = {};
};

}  // namespace far
