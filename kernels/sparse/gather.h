// What follows from the orders: K and V in theirs, their summaries, and the means by which blocks are ranked.
#pragma once

#include "sparse/side.h"

namespace far {

// A thread takes one chunk of a cluster of rows, or of a block of K or V. Unless it kCopies, the ordered tensors hold
// only the summaries.
template <Dtype kDtype, int kHeadSize, bool kCopies>
class Gather {
  using Sum = ChunkSum<kDtype>;
  static constexpr u32 kChunks = kHeadSize / Sum::kElements;

 public:
  FAR_DEVICE explicit Gather(const far_sparse_kernel_args &args)
      : args_(args),
        side_(args),
        count_(side_.extent().count),
        item_((side_.block * FAR_ROW_KERNEL_THREADS + thread_index()) / kChunks),
        chunk_(thread_index() % kChunks) {}

  FAR_DEVICE void run() const { side_.is_of_keys() ? gather_block() : average_rows(); }

 private:
  // A ragged tile's last clusters repeat its last row.
  FAR_DEVICE void average_rows() const {
    const u32 clusters = args_.problem.row_tiles * (FAR_SPARSE_ROWS / FAR_CLUSTER);
    if (item_ >= clusters) return;
    const Sum mean = mean_of(item_, [&](int row) { return side_.channels(row); }, [](int, const Chunk &) {});
    float *destination = args_.row_means + (static_cast<i64>(side_.head) * clusters + item_) * kHeadSize;
    FAR_UNROLL for (int i = 0; i < Sum::kElements; i++) destination[chunk_ * Sum::kElements + i] = mean.sums[i];
  }

  // The summaries past the last key are zeros: they get no weight, but must be finite.
  FAR_DEVICE void gather_block() const {
    constexpr int kClusters = FAR_SPARSE_KEYS / FAR_CLUSTER;
    const int block = static_cast<int>(item_ / 2), summary_keys = args_.problem.order.summary_keys;
    if (block * kClusters >= summary_keys) return;
    const bool is_k = item_ % 2 == 0;
    const far_kernel_tensor from = is_k ? args_.problem.k : args_.problem.v;
    const Row start = side_.row(0);
    const char *source = start.in(from);
    char *destination = start.in(args_.ordered_k) + (is_k ? 0 : args_.ordered_v.data - args_.ordered_k.data);
    const auto store = [&](int key, const Chunk &chunk) {
      store_as(destination + (static_cast<i64>(key) * kChunks + chunk_) * kChunkBytes, chunk);
    };

    const bool has_keys = block * FAR_SPARSE_KEYS < count_;
    Sum block_mean;
    FAR_KEEP_LOOP for (int cluster = block * kClusters; cluster < (block + 1) * kClusters; cluster++) {
      Sum mean;
      if (has_keys) {
        mean = mean_of(
            cluster, [&](int key) { return source + key * from.token_stride; },
            [&](int place, const Chunk &chunk) {
              if (kCopies && place < count_) store(summary_keys + place, chunk);
            });
      }
      store(cluster, mean.rounded());
      FAR_UNROLL for (int i = 0; i < Sum::kElements; i++) block_mean.sums[i] += mean.sums[i] / kClusters;
    }
    if (!is_k || !has_keys) return;
    const i64 index = (static_cast<i64>(side_.head) * kChunks + chunk_) * args_.key_blocks + block;
    store_as(args_.block_means + index * kChunkBytes, block_mean.rounded());
  }

  // Calls take(place, chunk) for each of the cluster's tokens.
  template <class Address, class Take>
  FAR_DEVICE Sum mean_of(int cluster, Address address, Take take) const {
    constexpr int kAtOnce = 8;
    const int *order = side_.of_head(side_->order);
    Sum mean;
    FAR_KEEP_LOOP for (int first = cluster * FAR_CLUSTER; first < (cluster + 1) * FAR_CLUSTER; first += kAtOnce) {
      Chunk chunks[kAtOnce];
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
        chunks[i] = load_as<Chunk>(address(order[smaller(first + i, count_ - 1)]) + chunk_ * kChunkBytes);
      }
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
        mean.add(chunks[i], 1.0f / int{FAR_CLUSTER});
        take(first + i, chunks[i]);
      }
    }
    return mean;
  }

  const far_sparse_kernel_args &args_;
  const Side side_;
  const int count_;
  const u32 item_, chunk_;
};

}  // namespace far
