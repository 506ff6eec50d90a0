// What the consumers of both of Hopper's loops do: follow the pieces, start products, mask edges and store results.
#pragma once

#include "hopper/feed.h"

namespace far {

template <Dtype dtype, int head_size, far_hopper_tile tile>
struct HopperShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr Mode kMode = Mode::plain;
  static constexpr far_hopper_tile kTile = tile;
  static constexpr int kConsumers = tile.consumers;
  static constexpr int kThreads = (1 + kConsumers) * FAR_WARPGROUP_THREADS;
  static constexpr int kStages = tile.stages;
  static constexpr int kStationaryBuffers = tile.stationary_buffers;

  static constexpr int kHeadSize = head_size;
  static constexpr int kKeys = tile.keys;
  static constexpr int kKeyBlocks = kKeys / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;
  static constexpr int kRows = kConsumers * FAR_CONSUMER_ROWS;
};

// The body of a kernel.
template <template <class> class Loop, class S>
FAR_DEVICE void feed_and_consume(const far_hopper_kernel_args &args) {
  Feed<S> &feed = Feed<S>::start(args);
  const int wave = uniform_in_wave(wave_index());
  if (wave < kGroupWaves) {
    if constexpr (S::kConsumers > 1) shrink_registers<S::kConsumers == 2 ? 40 : 32>();
    feed.produce(args, wave);
  } else {
    if constexpr (S::kConsumers > 1) grow_registers<S::kConsumers == 2 ? 232 : 160>();
    if (feed.await_piece(0)) Loop<S>(args, feed, wave - kGroupWaves).run();
  }
}

// body(element, lane row, column from the lane's first)
template <int kBlocks, class Body>
FAR_DEVICE void for_each_element(Matrix::Block (&blocks)[kBlocks], Body body) {
  FAR_UNROLL for (int k = 0; k < kBlocks; k++) {
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      body(blocks[k][e], Matrix::lane_row(e), k * FAR_BLOCK + Matrix::column(e));
    }
  }
}

// S also gives kStationaryOperands, kMaps, kIsDkDv and Scalars.
template <class S>
class Consumer {
 public:
  FAR_DEVICE Consumer(const far_hopper_kernel_args &args, Feed<S> &feed, int wave)
      : args_(args), feed_(feed), wave_(wave) {}

 protected:
  using Stationary = Feed<S>::Stationary;
  using Streamed = Feed<S>::Streamed;
  using Stage = Turn<S::kStages>;
  using Scores = Matrix::Block[S::kKeyBlocks];
  using Weights = Matrix::Operand[S::kKeyBlocks];
  using Sums = Matrix::Block[S::kChannelBlocks];

  FAR_DEVICE int row_index(int r) const { return wave_ * FAR_BLOCK + Matrix::query(r); }

  FAR_DEVICE void begin_piece() {
    const far_piece &piece = feed_.piece(piece_);
    key_ = uniform_in_wave(piece.key_begin);
    key_end_ = uniform_in_wave(piece.key_end);
    unmasked_begin_ = uniform_in_wave(piece.unmasked_begin);
    unmasked_end_ = uniform_in_wave(piece.unmasked_end);
    feed_.stationary_ring.await(StationaryTurn::of_use(piece_));
  }

  FAR_DEVICE void release_stationary(u32 piece) { feed_.stationary_ring.release(StationaryTurn::of_use(piece)); }

  // ---- Products, which only start ----

  // Stationary operand i times the rows of streamed operand i. It is read from shared memory each time: in registers it
  // gains 1% at most, and ptxas 13.0 then sometimes overwrites it within the loop.
  FAR_DEVICE void multiply(Scores &scores, int i, Stage stage) {
    const u64 rows = Stationary::describe(stationary_rows(piece_, i, wave_ / kGroupWaves * kGroupWaves));
    const u64 columns = Streamed::describe(feed_.streamed[i][stage.slot]);
    begin_products();
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      start_scores<S::kDtype>(scores, Stationary::at_channel_block(rows, c), Streamed::at_channel_block(columns, c),
                              c > 0);
    }
    end_products();
  }

  // The weights times streamed operand i. Unless `adds`, the sums start anew.
  FAR_DEVICE void accumulate(Sums &sums, const Weights &weights, int i, Stage stage, bool adds) {
    const u64 rows = Streamed::describe(feed_.streamed[i][stage.slot]);
    begin_products();
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      start_sums<S::kDtype>(sums, weights[k], Streamed::at_row_block(rows, k), k > 0 || adds);
    }
    end_products();
  }

  FAR_DEVICE static void round_into(Weights &weights, const Scores &scores) {
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) weights[k] = Matrix::weight_operand<S::kDtype>(scores[k]);
  }

  // ---- Scores ----

  // Removes the keys outside each row's window, and those past the end.
  FAR_DEVICE void mask_edges(Scores &scores) const {
    const far_forward_kernel_args &problem = args_.problem;
    if (key_ + S::kKeys > unmasked_end_) {
      hide(
          scores, [&](int position) { return smaller(position + problem.window_right, key_end_ - 1); },
          [](int column, int last) { return column > last; });
    }
    if (key_ < unmasked_begin_) {
      hide(
          scores, [&](int position) { return larger(position - problem.window_left, 0); },
          [](int column, int first) { return column < first; });
    }
  }

  FAR_DEVICE float scalar(Stage stage, int which, int column) const {
    return load_as<Vector<float, 2>>(
        &feed_.scalars[stage.slot][which][Matrix::first_column() + column / 2 * 2])[column % 2];
  }

  // ---- Results, which leave through the buffer that had the piece's stationary operand i ----

  FAR_DEVICE void stage_result(u32 number, int i, const Sums &sums) {
    char *rows = stationary_rows(number, i, wave_);
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      Stationary::write_block(rows, c, Matrix::weight_operand<S::kDtype>(sums[c]));
    }
    fence_shared_writes();
    __syncwarp();
    if (lane_index() == 0) {
      const far_piece &piece = feed_.piece(number);
      const Row first = row_of(args_, piece, wave_ * FAR_BLOCK);
      const int map = i == 0 ? FAR_MAP_RESULT : FAR_MAP_DV;
      Stationary::store(rows, {args_, map, first.batch, first.head, first.token, piece.token_end});
    }
  }

  // Frees the previous piece's buffer: a step after staging, when the copy has usually read it, and in any case before
  // the piece that needs it.
  FAR_DEVICE void release_staged() {
    if (!holds_result_) return;
    wait_for_stores();
    release_stationary(piece_ - 1);
    holds_result_ = false;
  }

  const far_hopper_kernel_args &args_;
  Feed<S> &feed_;
  const int wave_;  // Among the consumers.
  u32 piece_ = 0;
  int key_, key_end_;
  bool holds_result_ = false;

 private:
  template <class Bound, class IsBeyond>
  FAR_DEVICE void hide(Scores &scores, Bound bound_at, IsBeyond is_beyond) const {
    int bounds[Matrix::kLaneRows];
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const int position = feed_.piece(piece_).position + (row_index(r) >> args_.group_shift);
      bounds[r] = bound_at(position) - key_ - Matrix::first_column();
    }
    for_each_element(scores, [&](float &score, int r, int column) {
      if (is_beyond(column, bounds[r])) score = -kInfinity;
    });
  }

  using StationaryTurn = Turn<S::kStationaryBuffers>;
  FAR_DEVICE char *stationary_rows(u32 piece, int i, int wave) const {
    return feed_.stationary[StationaryTurn::of_use(piece).slot][i] + wave * FAR_BLOCK * Stationary::kRowBytes;
  }

  int unmasked_begin_, unmasked_end_;
};

}  // namespace far
