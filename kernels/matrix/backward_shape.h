// The extents of the backward matrix loop, and where a lane's scores lie. See backward_loop.h for rows and columns.
#pragma once

#include "matrix/wave_scores.h"

namespace far {

template <class S>
concept BackwardLoopShape = WaveShape<S> && StationaryShape<S> && requires {
  requires S::kRowWaves == 1 || S::kRowWaves == 2;
  requires S::kColumns == S::kKeys &&S::kRowBlocks == S::kQueryBlocks &&S::kColumnBlocks == S::kKeyBlocks;
  { S::kGradients } -> Like<int>;
  { S::kSumBlocks } -> Like<int>;
};

template <Dtype dtype, int head_size, far_backward_tile tile, Mode mode, bool is_dkdv>
struct BackwardShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr int kOperandBytes = kElementBytes<dtype>;
  static constexpr Mode kMode = mode;
  static constexpr bool kIsDkDv = is_dkdv;
  static constexpr far_backward_tile kTile = tile;
  static constexpr int kThreads = tile.waves * FAR_WAVE_SIZE;
  static constexpr int kRowWaves = tile.row_waves;
  static constexpr int kReadAhead = tile.read_ahead;

  static constexpr int kHeadSize = head_size;
  static constexpr int kRows = FAR_TILE_ROWS(tile);  // Per workgroup.
  static constexpr int kColumns = tile.streamed;     // Per step.
  static constexpr int kRowBlocks = tile.blocks;     // Per wave.
  static constexpr int kColumnBlocks = kColumns / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;

  // For the code that the forward pass uses too, where a row is a query and a column a key.
  static constexpr int kKeys = kColumns, kQueryBlocks = kRowBlocks, kKeyBlocks = kColumnBlocks;
  static constexpr bool kResidentQueries = tile.resident != 0;

  // One wave's sums: of how many gradients, and how many blocks of channels in each.
  static constexpr int kGradients = is_dkdv ? 2 / kRowWaves : 1;
  static constexpr int kSumBlocks = is_dkdv ? kChannelBlocks : kChannelBlocks / kRowWaves;
  static_assert(tile.waves % 2 == 0 && (is_dkdv || kChannelBlocks % kRowWaves == 0));

  FAR_DEVICE static int first_row() { return wave_index() % (tile.waves / kRowWaves) * kRowBlocks * FAR_BLOCK; }
};

// A lane's elements of WaveScores, as Derivatives wants them.
template <class S>
struct WaveLayout {
  static constexpr int kBlockColumns = kLaneElements / Matrix::kLaneRows;
  static constexpr int kRows = S::kRowBlocks * Matrix::kLaneRows;
  static constexpr int kColumns = S::kColumnBlocks * kBlockColumns;
  static constexpr bool kLosesNans = kPackingLosesNans<S::kDtype>;

  FAR_DEVICE static constexpr int element(int r, int c) {
    return (c % kBlockColumns / 2 * Matrix::kLaneRows + r % Matrix::kLaneRows) * 2 + c % 2;
  }
  FAR_DEVICE static int row_index(int r) {
    return WaveScores<S>::row_index(r / Matrix::kLaneRows, r % Matrix::kLaneRows);
  }
  FAR_DEVICE static float row_sum(float value) { return Matrix::row_sum(value); }
  FAR_DEVICE static int first_column() { return Matrix::first_column(); }
  FAR_DEVICE static constexpr int column(int c) {
    return c / kBlockColumns * FAR_BLOCK + Matrix::column(element(0, c));
  }

  template <class Scores>
  FAR_DEVICE static float get(const Scores &scores, int r, int c) {
    return scores[r / Matrix::kLaneRows][c / kBlockColumns][element(r, c)];
  }
  template <class Scores>
  FAR_DEVICE static void set(Scores &scores, int r, int c, float value) {
    scores[r / Matrix::kLaneRows][c / kBlockColumns][element(r, c)] = value;
  }
};

}  // namespace far
