// The backward pass on Hopper's asynchronous matrix unit: the two loops of matrix/backward_loop.h, with the plain
// arithmetic of gradients/derivatives.h. One consumer's arithmetic runs beside the other's products.
#pragma once

#include "gradients/probabilities.h"
#include "hopper/consumer.h"
#include "matrix/wave_sums.h"

namespace far {

template <Dtype dtype, int head_size, far_hopper_tile tile, bool is_dkdv>
struct HopperBackwardShape : HopperShape<dtype, head_size, tile> {
  static constexpr bool kIsDkDv = is_dkdv;
  static constexpr int kStationaryOperands = 2, kMaps = is_dkdv ? FAR_MAP_COUNT : FAR_MAP_DV;
  static constexpr int kExponent = kProbabilityExponent<dtype, is_dkdv>;
  static constexpr float kInverse = 1.0f / (1 << kExponent);

  // The row statistics of each query: the parts of its LSE, and the delta. They are streamed when it is.
  struct Scalars {
    static constexpr int kCount = 3;
    FAR_DEVICE static constexpr bool exist(const far_hopper_kernel_args &) { return is_dkdv; }

    FAR_DEVICE static Vector<float, kCount> of_output(const far_hopper_kernel_args &args, u32 index) {
      const float remainder = args.problem.lse_remainder ? args.problem.lse_remainder[index] : 0.0f;
      const LseParts parts = pivot_if_huge<kExponent>(args.problem.lse[index], remainder);
      return {parts.pivot, parts.exponent, args.deltas[index] * kInverse};
    }

    template <int kQueries, class QueryOf>
    FAR_DEVICE static void find(const far_hopper_kernel_args &args, const far_piece &piece, int head,
                                Vector<float, kCount> (&found)[kQueries], QueryOf query_of) {
      const far_forward_kernel_args &problem = args.problem;
      const u32 first =
          (piece.batch * problem.key_heads * args.streamed_heads + head) * problem.key_length + piece.first_key;
      FAR_UNROLL for (int i = 0; i < kQueries; i++) found[i] = of_output(args, first + query_of(i));
    }
  };
};

template <class S>
class HopperBackwardLoop : Consumer<S> {
  using Base = Consumer<S>;
  using Base::args_, Base::feed_, Base::piece_, Base::key_, Base::key_end_;
  enum { kPivot, kRowExponent, kDelta };
  static_assert(S::kStationaryBuffers > 1, "a buffer is freed during the next piece");

 public:
  using Base::Base;

  FAR_DEVICE void run() {
    do {
      Base::begin_piece();
      if constexpr (!S::kIsDkDv) find_stats();
      const int first_key = key_;
      int heads = S::kIsDkDv ? args_.streamed_heads : 1;
      for (bool adds = false; heads > 0; adds = true) {
        step(adds);
        Base::release_staged();
        if ((key_ += S::kKeys) >= key_end_) key_ = first_key, heads--;
      }
      store();
    } while (feed_.await_piece(piece_));
    Base::release_staged();
  }

 private:
  FAR_DEVICE void step(bool adds) {
    feed_.streamed_rings[0].await(stage_);
    Base::multiply(scores_, 0, stage_);
    feed_.streamed_rings[1].await(stage_);
    Base::multiply(dp_, 1, stage_);
    if constexpr (S::kIsDkDv) feed_.scalar_ring.await(stage_);
    const bool with_care = needs_care();

    await_products<1>(scores_);
    Base::mask_edges(scores_);
    if (with_care) {
      const float inverse = fast_reciprocal(args_.problem.logit_scale);
      for_each_element(scores_, [&](float &score, int r, int column) {
        const LseParts parts = {scalar(kPivot, r, column), scalar(kRowExponent, r, column)};
        score = pivoted<S::kExponent>(score, parts, args_.problem.logit_scale, inverse);
      });
    }
    const float scale = args_.problem.logit_scale * kLog2e;
    for_each_element(scores_, [&](float &score, int r, int column) {
      score = fast_exp2(score * scale + scalar(kRowExponent, r, column));
    });

    await_products<0>(dp_);
    if constexpr (!S::kIsDkDv) feed_.streamed_rings[1].release_for_wave(stage_);
    if (with_care && !args_.lse_gradient) settle_sole_keys();
    typename Base::Weights p, ds;
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      Matrix::Block block;
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        const float delta = scalar(kDelta, Matrix::lane_row(e), k * FAR_BLOCK + Matrix::column(e));
        block[e] = (dp_[k][e] * S::kInverse - delta) * scores_[k][e];
        if constexpr (!S::kIsDkDv) residues_[Matrix::lane_row(e)][e % 2] += block[e];
      }
      ds[k] = Matrix::weight_operand<S::kDtype>(block);
      p[k] = Matrix::weight_operand<S::kDtype>(scores_[k]);
    }

    Base::accumulate(sums_[0], ds, 0, stage_, adds);
    if constexpr (S::kIsDkDv) {
      Base::accumulate(sums_[1], p, 1, stage_, adds);
      feed_.scalar_ring.release(stage_);
      await_products<0>(sums_[1]);
      feed_.streamed_rings[1].release_for_wave(stage_);
    }
    await_products<0>(sums_[0]);
    feed_.streamed_rings[0].release_for_wave(stage_);
    stage_.advance();
  }

  FAR_DEVICE float scalar(int which, int r, int column) const {
    return S::kIsDkDv ? Base::scalar(stage_, which, column) : stats_[r][which];
  }

  FAR_DEVICE bool needs_care() const {
    bool found = false;
    if constexpr (S::kIsDkDv) {
      FAR_UNROLL for (int i = 0; i < S::kKeys; i += FAR_WAVE_SIZE) {
        found |= feed_.scalars[stage_.slot][kPivot][i + lane_index()] != 0.0f;
      }
    } else {
      found = stats_[0][kPivot] != 0.0f || stats_[1][kPivot] != 0.0f;
    }
    return any_lane(found);
  }

  // Makes their dP - delta exactly 0.
  FAR_DEVICE void settle_sole_keys() {
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        const float delta = scalar(kDelta, Matrix::lane_row(e), k * FAR_BLOCK + Matrix::column(e));
        if (is_sole_key<S::kExponent>(scores_[k][e])) dp_[k][e] = delta / S::kInverse;
      }
    }
  }

  // A row past the end stands for the last token.
  FAR_DEVICE u32 output_index(int r) const {
    const far_piece &piece = feed_.piece(piece_);
    Row row = row_of(args_, piece, Base::row_index(r));
    row.token = smaller(row.token, piece.token_end - 1);
    return row.output_index(args_.problem);
  }

  FAR_DEVICE const float *centre() const {
    const far_piece &piece = feed_.piece(piece_);
    const i64 head = static_cast<i64>(piece.entry) * (args_.problem.key_heads / args_.key_head_uses) + piece.key_head;
    return args_.key_centres + head * args_.problem.head_size;
  }

  // Looking at the centre now also brings it into the cache.
  FAR_DEVICE void find_stats() {
    Vector<float, 4> part = {};
    if (args_.key_centres)
      part = load_as<decltype(part)>(centre() + smaller<int>(4 * lane_index(), args_.problem.head_size - 4));
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      stats_[r] = S::Scalars::of_output(args_, output_index(r));
      residues_[r][0] = residues_[r][1] = 0.0f;
    }
    has_centre_ = any_lane(part[0] != 0.0f || part[1] != 0.0f || part[2] != 0.0f || part[3] != 0.0f);
  }

  FAR_DEVICE void subtract_residues() {
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const float residue = residue_of(args_, output_index(r), Matrix::row_sum(residues_[r][0] + residues_[r][1]));
      subtract_centre(sums_[0], r, residue, centre(), 0, args_.problem.head_size);
    }
  }

  FAR_DEVICE void store() {
    if (!S::kIsDkDv && has_centre_) subtract_residues();
    const float soundness = feed_.piece(piece_).is_sound ? 1.0f : kNan;
    FAR_UNROLL for (int i = 0; i < (S::kIsDkDv ? 2 : 1); i++) {
      // Rows of no sequence may hold NaN, and the one step of their piece has multiplied them.
      if (key_end_ == 0) for_each_element(sums_[i], [](float &sum, int, int) { sum = 0.0f; });
      const float factor = soundness * (i == 0 ? args_.problem.logit_scale : S::kInverse);
      for_each_element(sums_[i], [&](float &sum, int, int) { sum *= factor; });
      Base::stage_result(piece_, i, sums_[i]);
    }
    Base::holds_result_ = true;
    feed_.release_piece(piece_++);
  }

  Base::Stage stage_;
  Vector<float, S::Scalars::kCount> stats_[Matrix::kLaneRows];
  float residues_[Matrix::kLaneRows][2];  // Two chains of sums in each row, against their latency.
  bool has_centre_ = false;
  Base::Scores scores_ = {}, dp_ = {};
  Base::Sums sums_[S::kIsDkDv ? 2 : 1] = {};
};

}  // namespace far
