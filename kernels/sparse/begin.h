// What comes before the splits: a first order, and the landmarks.
#pragma once

#include "common/mask.h"
#include "sparse/side.h"

namespace far {

FAR_DEVICE void store_extent(const far_sparse_kernel_args &args, const Side &side, far_order_extent extent) {
  if (thread_index() != 0 || side.key_head() != 0) return;
  side->extents[side.batch()] = extent;
  if (side.is_of_keys()) args.key_lengths[side.batch()] = args.problem.order.summary_keys + extent.count;
}

// A workgroup puts one head's protected tokens first, and leaves out hidden keys. It fills both buffers, since the
// splits copy only the free tokens.
FAR_DEVICE void begin_order(const far_sparse_kernel_args &args) {
  constexpr int kWaves = FAR_BEGIN_THREADS / FAR_WAVE_SIZE;
  const Side side(args);
  const far_kernel_mask &mask = args.problem.mask;
  const Stretch own = Stretch{0, side->tokens}.of_wave(kWaves);

  if (!side->protected_tokens && !(side.is_of_keys() && mask.data)) {
    for (int index = static_cast<int>(thread_index()); index < side->tokens; index += FAR_BEGIN_THREADS) {
      side.of_head(side->order)[index] = index;
    }
    return store_extent(args, side, {0, side->tokens});
  }

  // body(token, the votes of the protected, those of the free)
  const auto for_each_token = [&](auto body) {
    for (int first = own.begin; first < own.end; first += FAR_WAVE_SIZE) {
      const int index = first + static_cast<int>(lane_index());
      const Row row = side.row(smaller(index, own.end - 1));
      const bool is_hidden =
          side.is_of_keys() && mask.data &&
          read_mask<BoolMask>(args.problem, mask.data + row.batch * mask.batch_stride, row.token) == 0;
      const bool counts = index < own.end && !is_hidden;
      const bool is_protected = side->protected_tokens && side->protected_tokens[row.token] != 0;
      body(index, ballot(counts && is_protected), ballot(counts && !is_protected));
    }
  };

  FAR_LDS int counts[kWaves][2];
  int guarded = 0, free = 0;
  for_each_token([&](int, u64 protected_votes, u64 free_votes) {
    guarded += count_bits(protected_votes);
    free += count_bits(free_votes);
  });
  if (lane_index() == 0) counts[wave_index()][0] = guarded, counts[wave_index()][1] = free;
  workgroup_barrier();

  far_order_extent extent = {0, 0};
  guarded = free = 0;
  for (int wave = 0; wave < kWaves; wave++) {
    extent = {extent.protected_count + counts[wave][0], extent.count + counts[wave][0] + counts[wave][1]};
    if (wave < wave_index()) guarded += counts[wave][0], free += counts[wave][1];
  }
  store_extent(args, side, extent);
  for_each_token([&](int index, u64 protected_votes, u64 free_votes) {
    const int place = protected_votes >> lane_index() & 1
                          ? guarded + votes_before_lane(protected_votes)
                          : extent.protected_count + free + votes_before_lane(free_votes);
    if ((protected_votes | free_votes) >> lane_index() & 1) {
      side.of_head(side->order)[place] = side.of_head(side->next_order)[place] = index;
    }
    guarded += count_bits(protected_votes);
    free += count_bits(free_votes);
  });
}

// A side's landmarks are sums of sampled tokens of the other, so the distance between two keys' features estimates how
// much their logits differ over the queries. The rows' landmarks have as many minus signs as plus signs, since an
// offset in the keys does not change which of them a row prefers. A thread makes one chunk.
template <Dtype kDtype, int kHeadSize>
FAR_DEVICE void find_landmarks(const far_sparse_kernel_args &args) {
  constexpr u32 kChunks = kHeadSize * kElementBytes<kDtype> / kChunkBytes;
  const Side side(args), sampled = side.other();
  const u32 item = side.block * FAR_ROW_KERNEL_THREADS + thread_index();
  const far_order_extent extent = sampled.extent();
  const int first = extent.protected_count < extent.count ? extent.protected_count : 0;

  ChunkSum<kDtype> landmark;
  if (extent.count > 0) {
    FAR_UNROLL for (u32 term = 0; term < FAR_LANDMARK_TERMS; term++) {
      const far_row_seed draw = far_seed_row(0, 1, item / kChunks * FAR_LANDMARK_TERMS + term);
      const int index = sampled.of_head(sampled->order)[first + draw.start % (extent.count - first)];
      const bool is_negative = (side.is_of_keys() ? draw.salt : term) % 2 != 0;
      landmark.add(load_as<Chunk>(sampled.channels(index) + item % kChunks * kChunkBytes),
                   (is_negative ? -1.0f : 1.0f) / int{FAR_LANDMARK_TERMS});
    }
  }
  store_as(side->landmarks + (static_cast<i64>(side.head) * FAR_FEATURES * kChunks + item) * kChunkBytes,
           landmark.rounded());
}

// From a token's product with a landmark to its feature: the root of FAR_LANDMARK_TERMS / FAR_FEATURES, in logits.
FAR_DEVICE float feature_scale(const far_sparse_kernel_args &args) {
  static_assert(FAR_FEATURES == 8 * FAR_LANDMARK_TERMS);
  return args.problem.score_scale * 0.353553391f;
}

}  // namespace far
