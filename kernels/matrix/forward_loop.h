// The forward pass for every matrix unit, up to head size 256. A wave owns some rows and keeps their outputs in
// registers; K and V pass through LDS.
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
  static constexpr far_tile kTile = tile;
  static constexpr int kThreads = tile.waves * FAR_WAVE_SIZE;
  static constexpr int kReadAhead = tile.read_ahead;
  static constexpr bool kResidentQueries = tile.resident_queries != 0;

  static constexpr int kHeadSize = head_size;
  static constexpr int kKeys = tile.keys;
  static constexpr int kQueryBlocks = tile.query_blocks;
  static constexpr int kKeyBlocks = kKeys / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;
  static constexpr int kRows = tile.waves * kQueryBlocks * FAR_BLOCK;
  static_assert(kKeys % FAR_BLOCK == 0 && kHeadSize % FAR_BLOCK == 0);

  FAR_DEVICE static int first_row() { return wave_index() * kQueryBlocks * FAR_BLOCK; }
  FAR_DEVICE static constexpr int first_channel(int block) { return block * FAR_BLOCK; }
};

template <ForwardLoopShape S, KeyBlockIterator<S> Blocks = KeyBlocks<S>>
class ForwardLoop {
  // Kernels with options have 64-bit offsets, and larger heads leave no registers.
  static constexpr bool kHoldsOffsets = Matrix::kFetchesIntoRegisters && !has_options(S::kMode) && S::kHeadSize <= 128;
  // Where the softmax overlaps the product, a branch between them costs a tenth of the speed, so training has a loop of
  // its own. Dropout needs the sums before it drops.
  static constexpr bool kTrains = S::kMode != Mode::sparse;
  static constexpr bool kCanSumOperands =
      kTrains && kSumsRoundedWeights<S::kDtype> && SumsRows<Matrix> && !has_options(S::kMode);
  using Keys =
      KeyStream<S, Matrix::RowTile<S::kOperandBytes, S::kKeys, S::kHeadSize, S::kThreads>, Blocks, kHoldsOffsets>;
  using Values =
      KeyStream<S, Matrix::ValueTile<S::kOperandBytes, S::kKeys, S::kHeadSize, S::kThreads>, Blocks, kHoldsOffsets>;
  using Queries = Matrix::WaveQueries<S>;
  using Operand = Matrix::Operand;
  using Mask = Either<S::kMode == Mode::masked, RowMask<S>,
                      typename Either<S::kMode == Mode::sparse, SummaryMask<S>, KeyMask<S>>::Type>::Type;

 public:
  using Args = far_forward_kernel_args;

  FAR_DEVICE ForwardLoop(const Args &args, const Work<S> &work)
      : args_(args), work_(work), rows_(args, work_), mask_(args, work_, mask_memory()) {}

  // K and V have one buffer each, and each is fetched while the other is in use. The barrier that publishes one also
  // tells the workgroup that the other is free.
  FAR_DEVICE void run() {
    const Blocks blocks(args_, work_);
    const KeyBlock first = blocks.first();
    fetch_queries();
    keys_.start(work_, args_.k, args_.head_size, first.key);
    values_.start(work_, args_.v, args_.value_head_size, first.key);
    if (blocks.has(first)) fetch_keys(first);
    rows_.begin();
    queries_.finish(query_memory());

    if (kCanSumOperands && args_.out_remainder) {
      steps<kCanSumOperands>(blocks, first);
    } else {
      steps<false>(blocks, first);
    }
    rows_.for_each_row([&](int q, int r) { rows_.states[q][r] = whole_row<S::kDtype>(rows_.states[q][r]); });
    rows_.store();
  }

 private:
  template <bool kSumsOperands>
  FAR_DEVICE void steps(const Blocks &blocks, KeyBlock block) {
    while (blocks.has(block)) {
      const int key = block.key;
      publish_keys(block);
      fetch_values(key);
      score();
      mask(block);  // Before the next fetch, which a wait for the mask's own loads would drain.

      publish_values();
      block = blocks.after(block);
      if (blocks.has(block)) fetch_keys(block);
      softmax(key);
      accumulate<kSumsOperands>();
    }
  }

  FAR_DEVICE void score() {
    Operand queries[S::kQueryBlocks];
    pipeline<S::kChannelBlocks, S::kKeyBlocks, S::kReadAhead>(
        [&](int c, int k) { return Keys::key_operand(key_memory(), k, c); },
        [&](int c, int k, const Operand &keys) {
          FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
            if (k == 0) queries[q] = queries_.operand(query_memory(), q, c);
            rows_.scores[q][k] =
                Matrix::multiply_add<S::kDtype>(queries[q], keys, c == 0 ? Matrix::Block{} : rows_.scores[q][k]);
          }
        });
    finish_product(rows_.scores);
  }

  FAR_DEVICE void mask(KeyBlock block) {
    if constexpr (has_options(S::kMode)) {
      rows_.scale_and_cap();
      rows_.add_biases(block);
      if constexpr (!Blocks::kConsecutive) rows_.hide_blocks(block);
    }
    mask_.apply(rows_, block);
    if (work_.is_edge(block.key)) rows_.mask_edge(block.key);
  }

  FAR_DEVICE void softmax(int key) {
    float maxima[S::kQueryBlocks][Matrix::kLaneRows];
    rows_.find_maxima(maxima);
    rows_.softmax(maxima);
    if constexpr (kTrains && !kCanSumOperands) rows_.sum_rounded_weights();
    rows_.drop(key);
  }

  template <bool kSumsOperands>
  FAR_DEVICE void accumulate() {
    Operand weights[S::kQueryBlocks];
    pipeline<S::kKeyBlocks, S::kChannelBlocks, S::kReadAhead>(
        [&](int k, int c) { return Values::operand(value_memory(), k, c); },
        [&](int k, int c, const Operand &values) {
          FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
            if (c == 0) weights[q] = Matrix::weight_operand<S::kDtype>(rows_.scores[q][k]);
            if constexpr (kSumsOperands) {
              if (c == 0) rows_.sum_rounded_weights(q, weights[q]);
            }
            rows_.out[q][c] = Matrix::multiply_add<S::kDtype>(weights[q], values, rows_.out[q][c]);
          }
        });
  }

  // ---- Staging ----

  FAR_DEVICE void fetch_queries() {
    rows_.for_each_row([&](int q, int r) {
      queries_.fetch(query_memory(), q, r, work_.row(rows_.row_index(q, r)).in(args_.q), args_.head_size);
    });
  }

  FAR_DEVICE void fetch_keys(KeyBlock block) {
    mask_.fetch(block);  // First, since LLVM waits between the branches for its type.
    keys_.fetch(key_memory(), work_, args_.k, args_.head_size, block.key);
  }

  FAR_DEVICE void publish_keys(KeyBlock block) {
    keys_.commit(key_memory());
    mask_.commit(block);
    workgroup_barrier();
  }

  FAR_DEVICE void fetch_values(int key) { values_.fetch(value_memory(), work_, args_.v, args_.value_head_size, key); }

  FAR_DEVICE void publish_values() {
    values_.commit(value_memory());
    workgroup_barrier();
    keys_.forget();  // The last step fetches none, so to the compiler the old ones would stay live through the loop.
  }

  // V comes first, where the short offsets of its paired stores reach.
  static constexpr int kLdsBytes = Values::kBytes + Keys::kBytes + Queries::kBytes + Mask::kBytes;
  FAR_DEVICE static char *value_memory() {
    return lds_memory<kLdsBytes, FAR_NVIDIA_LDS_BYTES(S::kHeadSize, S::kTile, S::kMode == Mode::masked)>();
  }
  FAR_DEVICE static char *key_memory() { return value_memory() + Values::kBytes; }
  FAR_DEVICE static char *query_memory() { return key_memory() + Keys::kBytes; }
  FAR_DEVICE static char *mask_memory() { return query_memory() + Queries::kBytes; }

  const far_forward_kernel_args &args_;
  const Work<S> work_;
  WaveRows<S> rows_;
  Queries queries_;
  Keys keys_;
  Values values_;
  Mask mask_;
};

}  // namespace far
