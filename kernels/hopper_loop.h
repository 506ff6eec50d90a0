// The forward pass on Hopper's asynchronous matrix unit. Each consumer owns 64 rows. It starts a step's scores together
// with the previous step's share of the output, and takes the softmax while that runs; so does it across the end of a
// piece. Consumers start their products in turn, so that one's softmax also runs beside another's products.
#pragma once

#include "hopper_feed.h"
#include "hopper_softmax.h"

namespace far {

template <Dtype dtype, int head_size, far_hopper_tile tile>
struct HopperShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr Mode kMode = Mode::plain;
  static constexpr bool kTransposed = false;
  static constexpr far_hopper_tile kTile = tile;
  static constexpr int kConsumers = tile.consumers;
  static constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
  static constexpr int kStages = tile.stages;
  static constexpr int kQueryBuffers = tile.query_buffers;
  static constexpr bool kResidentQueries = tile.resident_queries != 0;

  static constexpr int kHeadSize = head_size;
  static constexpr int kKeys = tile.keys;
  static constexpr int kKeyBlocks = kKeys / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;
  static constexpr int kRows = kConsumers * FAR_CONSUMER_ROWS;
};

template <class S>
class HopperLoop {
  using Queries = Feed<S>::Queries;
  using Keys = Feed<S>::Keys;
  using States = far_softmax_state[Matrix::kLaneRows];

  // With two buffers, a piece's output leaves through the one that had its Q. With one, it leaves from registers.
  static constexpr bool kStagesOutput = S::kQueryBuffers == 2;

 public:
  FAR_DEVICE static void run(const far_hopper_kernel_args &args) {
    release_next_kernel();
    Feed<S> &feed = Feed<S>::start(args);
    const int wave = agreed(wave_index());
    if (wave < kGroupWaves) {
      if constexpr (S::kConsumers > 1) shrink_registers<S::kConsumers == 2 ? 40 : 32>();
      feed.produce(args);
    } else {
      if constexpr (S::kConsumers > 1) grow_registers<S::kConsumers == 2 ? 232 : 160>();
      if (feed.await_piece(0)) HopperLoop(args, feed, wave - kGroupWaves).consume();
    }
  }

 private:
  FAR_DEVICE HopperLoop(const far_hopper_kernel_args &args, Feed<S> &feed, int wave)
      : args_(args), feed_(feed), wave_(wave), consumer_(wave / kGroupWaves) {}

  FAR_DEVICE void consume() {
    if (consumer_ == S::kConsumers - 1) pass_turn();
    begin_piece();
    feed_.key_ring.await(key_turn_);
    await_turn();
    score();
    pass_turn();
    finish_scores<0>();
    mask();
    softmax_.weigh(scores_, args_.problem.logit_scale);
    hold_weights();

    for (;;) {
      States finished = {softmax_.states[0], softmax_.states[1]};
      const bool is_new = (key_ += S::kKeys) >= key_end_;
      if (is_new) {
        release_staged_output();
        if (!feed_.await_piece(++piece_)) break;
        begin_piece();
      }

      feed_.key_ring.await(key_turn_);
      await_turn();
      score();
      accumulate();
      pass_turn();

      finish_scores<1>();
      mask();
      softmax_.weigh(scores_, args_.problem.logit_scale);
      release_staged_output();

      finish_accumulating();
      if (is_new) {
        store(finished);
      } else {
        softmax_.rescale(out_);
      }
      hold_weights();
    }

    accumulate();
    finish_accumulating();
    store(softmax_.states);
    release_staged_output();
  }

  // ---- A step ----

  FAR_DEVICE void score() {
    const u64 queries = Queries::describe(query_rows(piece_, consumer_ * kGroupWaves));
    const u64 keys = Keys::describe(feed_.keys[key_turn_.slot]);
    begin_products();
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      start_product<S::kDtype, S::kResidentQueries ? Form::held_by_rows : Form::shared_by_rows>(
          scores_, Queries::at_channel_block(queries, c), queries_[c], Keys::at_channel_block(keys, c), c > 0);
    }
    end_products();
  }

  template <int kLater>
  FAR_DEVICE void finish_scores() {
    await_products<kLater>(scores_);
    feed_.key_ring.release(key_turn_);
    key_turn_.advance();
    if (!kStagesOutput && key_ + S::kKeys >= key_end_) feed_.query_ring.release(query_turn(piece_));
  }

  // Removes the keys outside each row's window, and those past the end.
  FAR_DEVICE void mask() {
    const far_forward_kernel_args &problem = args_.problem;
    if (key_ + S::kKeys > unmasked_end_) {
      hide([&](int position) { return smaller(position + problem.window_right, key_end_ - 1); },
           [](int column, int last) { return column > last; });
    }
    if (key_ < unmasked_begin_) {
      hide([&](int position) { return larger(position - problem.window_left, 0); },
           [](int column, int first) { return column < first; });
    }
  }

  template <class Bound, class IsBeyond>
  FAR_DEVICE void hide(Bound bound_at, IsBeyond is_beyond) {
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const int position = feed_.piece(piece_).position + (row_index(r) >> args_.group_shift);
      const int bound = bound_at(position) - key_ - Matrix::first_column();
      FAR_UNROLL for (int i = 0; i < S::kKeyBlocks * kLaneElements; i++) {
        const int k = i / kLaneElements, e = i % kLaneElements;
        if (Matrix::lane_row(e) == r && is_beyond(k * FAR_BLOCK + Matrix::column(e), bound)) scores_[k][e] = -kInfinity;
      }
    }
  }

  FAR_DEVICE void hold_weights() {
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) weights_[k] = Matrix::weight_operand<S::kDtype>(scores_[k]);
  }

  FAR_DEVICE void accumulate() {
    feed_.value_ring.await(value_turn_);
    const u64 values = Keys::describe(feed_.values[value_turn_.slot]);
    begin_products();
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      start_product<S::kDtype, Form::held_by_channels>(out_, 0, weights_[k], Keys::at_row_block(values, k), k > 0 || has_sums_);
    }
    end_products();
    has_sums_ = true;
  }

  FAR_DEVICE void finish_accumulating() {
    await_products<0>(out_);
    feed_.value_ring.release(value_turn_);
    value_turn_.advance();
  }

  FAR_DEVICE void await_turn() {
    if constexpr (S::kConsumers > 1) await_signal(1 + consumer_);
  }
  FAR_DEVICE void pass_turn() {
    if constexpr (S::kConsumers > 1) send_signal(consumer_ == S::kConsumers - 1 ? 1 : 2 + consumer_);
  }

  // ---- A piece ----

  FAR_DEVICE void begin_piece() {
    const far_piece &piece = feed_.piece(piece_);
    key_ = agreed(piece.key_begin);
    key_end_ = agreed(piece.key_end);
    unmasked_begin_ = agreed(piece.unmasked_begin);
    unmasked_end_ = agreed(piece.unmasked_end);
    softmax_.restart();
    feed_.query_ring.await(query_turn(piece_));
    if constexpr (S::kResidentQueries) {
      FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) queries_[c] = Queries::read_block(query_rows(piece_, wave_), c);
    }
  }

  // Of the piece before this one.
  FAR_DEVICE void store(const States &lane_states) {
    const far_forward_kernel_args &problem = args_.problem;
    const far_piece &piece = feed_.piece(piece_ - 1);
    States states;
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) states[r] = {lane_states[r].max, Matrix::row_sum(lane_states[r].sum)};

    if (agreed(piece.partial) != FAR_WHOLE_TILE) {
      store_partial(piece, states);
    } else {
      const float factors[] = {normaliser(problem, states[0]), normaliser(problem, states[1])};
      if constexpr (kStagesOutput) stage_output(piece, factors);
      FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
        const Row row = row_of(args_, piece, row_index(r));
        const bool exists = row.token < piece.token_end;
        if constexpr (!kStagesOutput) store_row(row.in(problem.out), r, factors[r], exists ? problem.value_head_size : 0);
        if (exists && Matrix::first_column() == 0) store_lse<S::kDtype>(problem, row.output_index(problem), states[r]);
      }
    }
    holds_output_ = kStagesOutput;
    has_sums_ = false;
  }

  FAR_DEVICE void stage_output(const far_piece &piece, const float (&factors)[Matrix::kLaneRows]) {
    char *rows = query_rows(piece_ - 1, wave_);
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) out_[c][e] *= factors[Matrix::lane_row(e)];
      Queries::write_block(rows, c, Matrix::weight_operand<S::kDtype>(out_[c]));
    }
    fence_shared_writes();
    __syncwarp();
    if (lane_index() == 0) {
      const Row first = row_of(args_, piece, wave_ * FAR_BLOCK);
      Queries::store(rows, args_.out, {first.batch, first.head, first.token, piece.token_end, args_.problem.query_length});
    }
  }

  // A step later, or before the next piece, so that the copy has usually read it.
  FAR_DEVICE void release_staged_output() {
    if (!holds_output_) return;
    wait_for_stores();
    feed_.query_ring.release(query_turn(piece_ - 1));
    holds_output_ = false;
  }

  FAR_DEVICE void store_row(char *row, int r, float factor, int channels) {
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      Matrix::store_row(row + c * FAR_BLOCK * kHalfBytes, out_[c], r, channels - c * FAR_BLOCK,
                        [&](float a, float b) { return pack<S::kDtype>(a * factor, b * factor); });
    }
  }

  FAR_DEVICE void store_partial(const far_piece &piece, const States &states) {
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const u32 row = piece.partial * S::kRows + row_index(r);
      float *destination = args_.problem.partial_out + row * S::kHeadSize + Matrix::first_column();
      FAR_UNROLL for (int i = 0; i < 2 * S::kChannelBlocks; i++) {
        const int e = i % 2 * 4 + 2 * r;
        store_as(destination + i * kChunk, Vector<float, 2>{out_[i / 2][e], out_[i / 2][e + 1]});
      }
      if (Matrix::first_column() == 0) args_.problem.partial_states[row] = states[r];
    }
  }

  FAR_DEVICE int row_index(int r) const { return wave_ * FAR_BLOCK + Matrix::query(r); }
  FAR_DEVICE static Turn<S::kQueryBuffers> query_turn(u32 piece) {
    return {piece % S::kQueryBuffers, piece / S::kQueryBuffers};
  }
  FAR_DEVICE char *query_rows(u32 piece, int wave) const {
    return feed_.queries[query_turn(piece).slot] + wave * FAR_BLOCK * Queries::kRowBytes;
  }

  const far_hopper_kernel_args &args_;
  Feed<S> &feed_;
  const int wave_, consumer_;  // Among the consumers.

  u32 piece_ = 0;
  int key_, key_end_, unmasked_begin_, unmasked_end_;
  Turn<S::kStages> key_turn_, value_turn_;
  bool has_sums_ = false, holds_output_ = false;

  HopperSoftmax<S> softmax_;
  Matrix::Operand queries_[S::kChannelBlocks] = {}, weights_[S::kKeyBlocks];
  Matrix::Block scores_[S::kKeyBlocks] = {}, out_[S::kChannelBlocks] = {};
};

}  // namespace far
