// What the forward matrix loops up to head size 256 do in a step, whichever wave does it. K and V pass through LDS.
#pragma once

#include "common/key_blocks.h"
#include "matrix/key_mask.h"
#include "matrix/key_stream.h"
#include "matrix/row_mask.h"
#include "matrix/summary_mask.h"
#include "matrix/wave_rows.h"

namespace far {

template <class S>
concept ForwardLoopShape = WaveRowsShape<S> && StationaryShape<S> && S::kKeys == S::kKeyBlocks * FAR_BLOCK;

template <Dtype dtype, int head_size, far_tile tile, Mode mode>
struct ForwardShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr int kOperandBytes = kElementBytes<dtype>;
  static constexpr Mode kMode = mode;
  static constexpr bool kIsDkDv = false;
  static constexpr bool kFavoursShortSequences = mode == Mode::plain;
  static constexpr far_tile kTile = tile;
  static constexpr int kThreads = tile.waves * FAR_WAVE_SIZE;
  static constexpr int kRowWaves = tile.row_waves;
  static constexpr int kReadAhead = tile.read_ahead;
  static constexpr bool kResidentQueries = tile.resident != 0;

  static constexpr int kHeadSize = head_size;
  static constexpr int kKeys = tile.keys;
  static constexpr int kQueryBlocks = tile.blocks;
  static constexpr int kKeyBlocks = kKeys / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;
  static constexpr int kRows = FAR_TILE_ROWS(tile);
  static_assert(kKeys % FAR_BLOCK == 0 && kHeadSize % FAR_BLOCK == 0);

  FAR_DEVICE static int first_row() {
    return (kRowWaves == 1 ? wave_index() : wave_index() % (tile.waves / kRowWaves)) * kQueryBlocks * FAR_BLOCK;
  }
  FAR_DEVICE static constexpr int first_channel(int block) { return block * FAR_BLOCK; }
};

template <ForwardLoopShape S, KeyBlockIterator<S> Blocks>
class ForwardStep {
  // Kernels with options have 64-bit offsets, and the largest tiles leave no registers.
  static constexpr bool kHoldsOffsets = Matrix::kFetchesIntoRegisters && !has_options(S::kMode) &&
                                        (S::kRowWaves == 2 ? S::kMode == Mode::plain : S::kHeadSize <= 128);

 public:
  using Keys =
      KeyStream<S, Matrix::RowTile<S::kOperandBytes, S::kKeys, S::kHeadSize, S::kThreads>, Blocks, kHoldsOffsets>;
  using Values =
      KeyStream<S, Matrix::ValueTile<S::kOperandBytes, S::kKeys, S::kHeadSize, S::kThreads>, Blocks, kHoldsOffsets>;
  using Mask = Either<S::kMode == Mode::masked, RowMask<S>,
                      typename Either<S::kMode == Mode::sparse, SummaryMask<S>, KeyMask<S>>::Type>::Type;

  // Where the softmax overlaps the product, a branch between them costs a tenth of the speed, so training has a loop of
  // its own. Dropout needs the sums before it drops.
  static constexpr bool kTrains = S::kMode != Mode::sparse;
  static constexpr bool kCanSumOperands =
      kTrains && kSumsRoundedWeights<S::kDtype> && SumsWeights<Matrix> && !has_options(S::kMode);

  const far_forward_kernel_args &args;
  const Work<S> work;
  WaveRows<S> rows;
  Keys keys;
  Values values;
  Mask mask;

  FAR_DEVICE ForwardStep(const far_forward_kernel_args &problem, const Work<S> &own, char *mask_memory)
      : args(problem), work(own), rows(problem, work), mask(problem, work, mask_memory) {}

  FAR_DEVICE void fetch_queries(Matrix::WaveQueries<S> &queries, char *memory) const {
    rows.for_each_row(
        [&](int q, int r) { queries.fetch(memory, q, r, work.row(rows.row_index(q, r)).in(args.q), args.head_size); });
  }

  FAR_DEVICE void start(KeyBlock first) {
    keys.start(work, args.k, args.head_size, first.key);
    values.start(work, args.v, args.value_head_size, first.key);
  }

  FAR_DEVICE void fetch_keys(char *memory, KeyBlock block) {
    mask.fetch(block);  // First, since LLVM waits between the branches for its type.
    keys.fetch(memory, work, args.k, args.head_size, block.key);
  }
  FAR_DEVICE void commit_keys(char *memory, KeyBlock block) {
    keys.commit(memory);
    mask.commit(block);
  }
  FAR_DEVICE void fetch_values(char *memory, int key) { values.fetch(memory, work, args.v, args.value_head_size, key); }

  // With the operands query(block of rows, block of channels). The scores end up masked.
  template <class Query>
  FAR_DEVICE void score(const char *key_memory, KeyBlock block, Query query) {
    Matrix::Operand queries[S::kQueryBlocks];
    pipeline<S::kChannelBlocks, S::kKeyBlocks, S::kReadAhead>(
        [&](int c, int k) { return Keys::key_operand(key_memory, k, c); },
        [&](int c, int k, const Matrix::Operand &columns) {
          FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
            if (k == 0) queries[q] = query(q, c);
            rows.scores[q][k] =
                Matrix::multiply_add<S::kDtype>(queries[q], columns, c == 0 ? Matrix::Block{} : rows.scores[q][k]);
          }
        });
    finish_product(rows.scores);

    if constexpr (has_options(S::kMode)) {
      rows.scale_and_cap();
      rows.add_biases(block);
      if constexpr (!Blocks::kConsecutive) rows.hide_blocks(block);
    }
    mask.apply(rows, block);
    if (work.is_edge(block.key)) rows.mask_edge(block.key);
  }

  // See WaveRows::softmax().
  template <class... Shrink>
  FAR_DEVICE void softmax(int key, Shrink... shrink) {
    float maxima[S::kQueryBlocks][Matrix::kLaneRows];
    rows.find_maxima(maxima);
    rows.softmax(maxima, shrink...);
    if constexpr (kTrains && !kCanSumOperands) rows.sum_rounded_weights();
    if constexpr (WaveRows<S>::kPacksWhileAdding) {
      rows.add_up_and_pack_weights();
    } else {
      rows.add_up_weights();
      rows.drop(key);
    }
  }

  FAR_DEVICE void add_up_lanes() {
    rows.for_each_row([&](int q, int r) { rows.states[q][r] = whole_row<S::kDtype>(rows.states[q][r]); });
  }
};

}  // namespace far
