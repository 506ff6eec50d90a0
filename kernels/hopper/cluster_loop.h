// Decoding with few key heads. A cluster has one key head's rows, at most FAR_BLOCK of them, and its waves take blocks
// of keys in turn, each through a ring of buffers of its own.
//
// Such a call is short, and its code is seldom in a cache, so every instruction before the first load and after the
// last one counts. That is why the loop is not unrolled and has one place that fetches.
#pragma once

#include "hopper/cluster_merge.h"

namespace far {

template <Dtype dtype, far_cluster_tile tile, bool paged>
struct ClusterShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr bool kPaged = paged;
  static constexpr far_cluster_tile kTile = tile;
  static constexpr int kWaves = tile.waves, kThreads = kWaves * FAR_WAVE_SIZE, kStages = tile.stages;
  static constexpr int kHeadSize = tile.head_size, kChannelBlocks = kHeadSize / FAR_BLOCK;
};

template <class S>
class ClusterLoop {
  using Queries = Matrix::RowTile<kHalfBytes, FAR_BLOCK, S::kHeadSize, S::kThreads>;
  using Keys = Matrix::ValueTile<kHalfBytes, FAR_BLOCK, S::kHeadSize, FAR_WAVE_SIZE>;  // And values.
  static constexpr int kStageBytes = 2 * Keys::kBytes, kRingBytes = S::kStages * kStageBytes;
  using Merge = ClusterMerge<S, kRingBytes>;

 public:
  FAR_DEVICE explicit ClusterLoop(const far_forward_kernel_args &args)
      : args_(args),
        head_(args, cluster_index()),
        wave_((head_.split * cluster_size() + rank_in_cluster()) * S::kWaves + uniform_in_wave(wave_index())),
        stride_(args.splits * cluster_size() * S::kWaves * FAR_BLOCK) {
    if constexpr (S::kPaged) {  // The entries that are wanted unless there is a window, while the length is on its way.
      prefetch(pages().entry(smaller(lane_key(wave_ * FAR_BLOCK), args.key_length - 1) / FAR_BLOCK));
    }
    sequence_ = batched_sequence(args, head_.batch);
    constexpr int kAlignment = S::kPaged ? FAR_BLOCK : 1;
    first_key_ = larger(position(0) - args.window_left, 0) / kAlignment * kAlignment + wave_ * FAR_BLOCK;
  }

  FAR_DEVICE void run() {
    fetch_queries();
    for (int step = 0;; step++) {  // Each uses the keys that were fetched kStages - 1 steps before.
      fetch(step);
      const int used = step - (S::kStages - 1), key = first_key_ + used * stride_;
      if (used < 0) continue;
      if (used == 0) prepare();
      await_batches_except<S::kStages - 1>();
      if (used == 0) workgroup_barrier();  // For Q.
      if (key >= sequence_.keys) break;
      __syncwarp();
      attend(stage(used), key);
      __syncwarp();
    }
    if (!sequence_.is_sound || (S::kPaged && any_lane(has_bad_page_))) states_[0].sum = states_[1].sum = kNan;
    merge().finish(out_, states_);
  }

 private:
  // The key that a causal mask aligns with a token. The last token sees the last key, whatever the window.
  FAR_DEVICE int position(int token) const { return token + sequence_.keys - sequence_.queries; }

  FAR_DEVICE Merge merge() const { return Merge(args_, head_, merge_memory(), ring(0)); }

  // What can wait until the first loads are on their way.
  FAR_DEVICE void prepare() {
    merge().open();
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const int aligned = position(head_.row(Matrix::query(r)).token);
      first_visible_[r] = aligned - args_.window_left;
      last_visible_[r] = smaller(aligned + args_.window_right, sequence_.keys - 1);
    }
  }

  FAR_DEVICE void attend(const char *keys, int key) {
    Matrix::Block scores = {};
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      scores = Matrix::multiply_add<S::kDtype>(Queries::query_operand(query_memory(), 0, c),
                                               Keys::key_operand(keys, 0, c), scores);
    }
    float maxima[Matrix::kLaneRows] = {states_[0].max, states_[1].max}, shrink[Matrix::kLaneRows];
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      const int r = Matrix::lane_row(e), own_key = key + Matrix::first_column() + Matrix::column(e);
      if (own_key < first_visible_[r] || own_key > last_visible_[r]) scores[e] = -kInfinity;
      maxima[r] = fast_max(maxima[r], scores[e]);
    }
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const float max = Matrix::row_max(maxima[r]);
      shrink[r] = weight(states_[r].max, max, args_.logit_scale);
      states_[r] = shrunk(states_[r], max, shrink[r]);
    }
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      far_softmax_state &state = states_[Matrix::lane_row(e)];
      scores[e] = key_weight<S::kDtype>(scores[e], state.max, args_.logit_scale);
      state.sum += scores[e];
    }
    const Matrix::Operand weights = Matrix::weight_operand<S::kDtype>(scores);
    if (wants_rounded_sums<S::kDtype>(args_)) add_rounded_weights<S::kDtype>(states_, {weights});
    FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) out_[c][e] *= shrink[Matrix::lane_row(e)];
      out_[c] = Matrix::multiply_add<S::kDtype>(weights, Keys::operand(keys + Keys::kBytes, 0, c), out_[c]);
    }
  }

  // ---- Staging ----

  struct QueryRows {
    const ClusterLoop &loop;
    FAR_DEVICE bool has(u32 row, u32 chunk) const {
      return row < loop.head_.rows && chunk * kChunkElements<kHalfBytes> < loop.args_.head_size;
    }
    FAR_DEVICE const char *address(u32 row, u32 chunk, u32 further) const {
      return loop.head_.row(row + further).in(loop.args_.q) + chunk * kChunkBytes;
    }
  };
  FAR_DEVICE void fetch_queries() { Queries::fetch(query_memory(), QueryRows{*this}); }

  FAR_DEVICE void fetch(int step) {
    const int key = first_key_ + step * stride_;
    if (key < sequence_.keys) {
      Row first = {sequence_.key_batch, sequence_.first_key + key, head_.key_head};
      if constexpr (S::kPaged) {
        const u32 block = smaller(lane_key(key), sequence_.keys - 1) / FAR_BLOCK;
        if (step % FAR_WAVE_SIZE == 0) {
          lane_page_ = pages().page(block);
          has_bad_page_ |= !pages().is_valid(block);
        }
        first.batch = __shfl_sync(kWholeWave, lane_page_, step % FAR_WAVE_SIZE);
        first.token = pages().first_token(static_cast<u32>(key) / FAR_BLOCK);
      }
      const auto rows_of = [&](const far_kernel_tensor &tensor, int channels) {
        return KeyRows<u32>(tensor.data, first.offset_in(tensor), tensor.token_stride, sequence_.keys - key,
                            channels * kHalfBytes);
      };
      Keys::fetch(stage(step), rows_of(args_.k, args_.head_size));
      Keys::fetch(stage(step) + Keys::kBytes, rows_of(args_.v, args_.value_head_size));
    }
    end_batch();
  }

  // The lanes look up the pages of as many steps at once, from the one that starts at `key`.
  FAR_DEVICE int lane_key(int key) const { return key + static_cast<int>(lane_index()) * stride_; }
  FAR_DEVICE Pages pages() const { return Pages(args_.sequences, head_.batch); }

  static constexpr int kLdsBytes = S::kWaves * kRingBytes + Queries::kBytes + Merge::kBytes;
  FAR_DEVICE static char *ring(int wave) {
    return lds_memory<kLdsBytes, FAR_CLUSTER_LDS_BYTES(S::kTile)>() + wave * kRingBytes;
  }
  FAR_DEVICE static char *stage(u32 step) { return ring(wave_index()) + step % S::kStages * kStageBytes; }
  FAR_DEVICE static char *query_memory() { return ring(S::kWaves); }
  FAR_DEVICE static char *merge_memory() { return query_memory() + Queries::kBytes; }

  const far_forward_kernel_args &args_;
  const KeyHead head_;
  const int wave_, stride_;  // Among the key head's waves; and the keys from one of its steps to the next.
  Sequence sequence_;
  int first_key_, lane_page_ = 0;
  bool has_bad_page_ = false;
  int first_visible_[Matrix::kLaneRows] = {}, last_visible_[Matrix::kLaneRows] = {};
  Matrix::Block out_[S::kChannelBlocks] = {};
  far_softmax_state states_[Matrix::kLaneRows] = {no_keys_yet(), no_keys_yet()};  // A lane sums its own columns.
};

}  // namespace far
