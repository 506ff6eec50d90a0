// One key head's rows, or its keys, as the kernels that order them see them. See far_sparse_kernel_args.
#pragma once

#include "common/entry.h"
#include "common/lanes.h"
#include "common/work.h"

namespace far {

constexpr int kFeatureBytes = FAR_FEATURES * kHalfBytes;  // Of a token.

// Features are fp16, and always finite: whatever the inputs hold, an order must come out as a permutation.
FAR_DEVICE u32 pack_features(float first, float second) {
  const auto finite = [](float value) { return -fast_max(-fast_max(value, -60000.0f), -60000.0f); };
  return pack<Dtype::fp16>(finite(first), finite(second));
}

// A launch has far_sparse_side::blocks workgroups for each head of the rows, and then for each head of the keys.
// Every stage starts by finding its Side, which waits for the stage ahead.
class Side {
 public:
  int head, block;  // The first counts across the batch, and the second within the head.

  FAR_DEVICE explicit Side(const far_sparse_kernel_args &args) : args_(args) {
    const u32 index = args.problem.first_block + block_index();
    const u32 for_rows = args.problem.batch * args.problem.key_heads * args.sides[FAR_ROW_SIDE].blocks;
    which_ = index < for_rows ? FAR_ROW_SIDE : FAR_KEY_SIDE;
    const u32 own = index < for_rows ? index : index - for_rows;
    head = uniform(static_cast<int>(own / args.sides[which_].blocks));
    block = uniform(static_cast<int>(own % args.sides[which_].blocks));
    batch_ = uniform(static_cast<int>(static_cast<u32>(head) / args.problem.key_heads));
    follow_previous_stage();
  }

  FAR_DEVICE Side other() const {
    Side found = *this;
    found.which_ = FAR_ROW_SIDE + FAR_KEY_SIDE - which_;
    return found;
  }

  FAR_DEVICE bool is_of_keys() const { return which_ == FAR_KEY_SIDE; }
  FAR_DEVICE const far_sparse_side *operator->() const { return &args_.sides[which_]; }
  FAR_DEVICE int batch() const { return batch_; }
  FAR_DEVICE int key_head() const { return head - batch_ * args_.problem.key_heads; }
  FAR_DEVICE far_order_extent extent() const { return (*this)->extents[batch_]; }

  // This head's part of an array with `size` elements for each token.
  template <class T>
  FAR_DEVICE T *of_head(T *array, int size = 1) const {
    return array + static_cast<i64>(head) * (*this)->tokens * size;
  }

  // Of the token, in q or k.
  FAR_DEVICE Row row(u32 index) const {
    const u32 group = is_of_keys() ? 1 : args_.problem.group;
    return {batch_, static_cast<int>(index / group), static_cast<int>(key_head() * group + index % group)};
  }
  FAR_DEVICE const char *channels(u32 index) const {
    return is_of_keys() ? row(index).in(args_.problem.k) : row(index).in(args_.problem.q);
  }

 private:
  const far_sparse_kernel_args &args_;
  int which_, batch_;
};

// The places from `begin` to `end` go to a workgroup's waves in equal stretches, each a multiple of the wave's size.
struct Stretch {
  int begin, end;

  FAR_DEVICE Stretch of_wave(int waves) const {
    const int size = divide_up(end - begin, waves * FAR_WAVE_SIZE) * FAR_WAVE_SIZE;
    const int first = smaller(begin + uniform_in_wave(wave_index()) * size, end);
    return {first, smaller(first + size, end)};
  }
};

// Some channels of a token, one chunk's worth, in fp32.
template <Dtype kDtype>
struct ChunkSum {
  static constexpr int kElements = kChunkElements<kElementBytes<kDtype>>;
  float sums[kElements] = {};

  FAR_DEVICE void add(const Chunk &chunk, float factor) {
    FAR_UNROLL for (int i = 0; i < kElements; i++) sums[i] += chunk_element<kDtype>(chunk, i) * factor;
  }

  FAR_DEVICE Chunk rounded() const {
    Chunk chunk;
    FAR_UNROLL for (int i = 0; i < 4; i++) {
      if constexpr (kDtype == Dtype::fp32) {
        chunk[i] = bits_as<u32>(sums[i]);
      } else {
        chunk[i] = pack<kDtype>(sums[2 * i], sums[2 * i + 1]);
      }
    }
    return chunk;
  }
};

}  // namespace far
