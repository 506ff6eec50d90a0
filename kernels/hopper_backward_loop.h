// The backward pass on Hopper's asynchronous matrix unit: the two loops of backward_loop.h, with the plain arithmetic
// of derivatives.h. One consumer's arithmetic runs beside the other's products.
#pragma once

#include "hopper_consumer.h"
#include "softmax.h"

namespace far {

template <Dtype dtype, int head_size, far_hopper_tile tile, bool transposed>
struct HopperBackwardShape : HopperShape<dtype, head_size, tile> {
  static constexpr bool kTransposed = transposed;
  static constexpr int kOwnOperands = 2, kMaps = transposed ? FAR_MAP_COUNT : FAR_MAP_PARTNER_RESULT;
  static constexpr int kExponent = kProbabilityExponent<dtype, transposed>;
  static constexpr float kInverse = 1.0f / (1 << kExponent);

  // What is known of each true query: the exponent that the LSE adds, and the delta. They pass by when it does.
  struct Facts {
    static constexpr int kCount = 2;
    FAR_DEVICE static constexpr bool exist(const far_hopper_kernel_args &) { return transposed; }

    FAR_DEVICE static Vector<float, kCount> of_output(const far_hopper_kernel_args &args, u32 index) {
      return {kExponent - args.problem.lse[index] * kLog2e, args.deltas[index] * kInverse};
    }

    template <int kQueries, class QueryOf>
    FAR_DEVICE static void find(const far_hopper_kernel_args &args, const far_piece &piece, int head,
                                Vector<float, kCount> (&found)[kQueries], QueryOf query_of) {
      const far_forward_kernel_args &problem = args.problem;
      const u32 first =
          (piece.batch * problem.key_heads * args.passing_heads + head) * problem.key_length + piece.first_key;
      FAR_UNROLL for (int i = 0; i < kQueries; i++) found[i] = of_output(args, first + query_of(i));
    }
  };
};

template <class S>
class HopperBackwardLoop : Consumer<S> {
  using Base = Consumer<S>;
  using Base::args_, Base::feed_, Base::piece_, Base::key_, Base::key_end_;
  enum { kLse, kDelta };
  static_assert(S::kOwnBuffers > 1, "a buffer is freed during the next piece");

 public:
  using Base::Base;

  FAR_DEVICE void run() {
    do {
      Base::begin_piece();
      if constexpr (!S::kTransposed) find_own_facts();
      const int first_key = key_;
      int heads = S::kTransposed ? args_.passing_heads : 1;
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
    feed_.passing_rings[0].await(stage_);
    Base::multiply(scores_, 0, stage_);
    feed_.passing_rings[1].await(stage_);
    Base::multiply(differences_, 1, stage_);
    if constexpr (S::kTransposed) feed_.fact_ring.await(stage_);

    await_products<1>(scores_);
    Base::mask_edges(scores_);
    const float scale = args_.problem.logit_scale * kLog2e;
    for_each_element(scores_, [&](float &score, int r, int column) {
      score = probability<S::kExponent>(score * scale + fact(kLse, r, column));
    });

    await_products<0>(differences_);
    if constexpr (!S::kTransposed) feed_.passing_rings[1].release_for_wave(stage_);
    typename Base::Weights probabilities, gradients;
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      Matrix::Block block;
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        const float delta = fact(kDelta, Matrix::lane_row(e), k * FAR_BLOCK + Matrix::column(e));
        block[e] = (differences_[k][e] * S::kInverse - delta) * scores_[k][e];
      }
      gradients[k] = Matrix::weight_operand<S::kDtype>(block);
      probabilities[k] = Matrix::weight_operand<S::kDtype>(scores_[k]);
    }

    Base::accumulate(sums_[0], gradients, 0, stage_, adds);
    if constexpr (S::kTransposed) {
      Base::accumulate(sums_[1], probabilities, 1, stage_, adds);
      feed_.fact_ring.release(stage_);
      await_products<0>(sums_[1]);
      feed_.passing_rings[1].release_for_wave(stage_);
    }
    await_products<0>(sums_[0]);
    feed_.passing_rings[0].release_for_wave(stage_);
    stage_.advance();
  }

  FAR_DEVICE float fact(int which, int r, int column) const {
    return S::kTransposed ? Base::fact(stage_, which, column) : own_facts_[r][which];
  }

  // A row past the end gets the last token's.
  FAR_DEVICE void find_own_facts() {
    const far_piece &piece = feed_.piece(piece_);
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      Row row = row_of(args_, piece, Base::row_index(r));
      row.token = smaller(row.token, piece.token_end - 1);
      own_facts_[r] = S::Facts::of_output(args_, row.output_index(args_.problem));
    }
  }

  FAR_DEVICE void store() {
    // Rows of no sequence may hold NaN, and the one step of their piece has multiplied them.
    if (key_end_ == 0) for_each_element(sums_[0], [](float &sum, int, int) { sum = 0.0f; });
    Base::stage_result(piece_, 0, sums_[0], [&](int) { return args_.problem.logit_scale; });
    if constexpr (S::kTransposed) Base::stage_result(piece_, 1, sums_[1], [](int) { return S::kInverse; });
    Base::holds_result_ = true;
    feed_.release_piece(piece_++);
  }

  Base::Stage stage_;
  Vector<float, 2> own_facts_[Matrix::kLaneRows];
  Base::Scores scores_ = {}, differences_ = {};
  Base::Sums sums_[S::kTransposed ? 2 : 1] = {};
};

}  // namespace far
