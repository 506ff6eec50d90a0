// The direction in which a sample of tokens' features spreads most, by power iteration.
#pragma once

#include "sparse/side.h"

namespace far {

constexpr int kLaneFeatures = kChunkElements<kHalfBytes>;
constexpr int kTokenLanes = FAR_FEATURES / kLaneFeatures;  // Neighbours, with a chunk each.

// A lane's part of a token's features, or of a direction.
struct Features {
  float values[kLaneFeatures];

  FAR_DEVICE static Chunk load(const char *all, u32 token) {
    return load_as<Chunk>(all + (token * kFeatureBytes + lane_index() % kTokenLanes * kChunkBytes));
  }
  FAR_DEVICE static Features of(const Chunk &chunk) {
    Features found;
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) found.values[i] = chunk_element<Dtype::fp16>(chunk, i);
    return found;
  }

  FAR_DEVICE float own_dot(const Features &other) const {
    float sum = 0.0f;
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) sum += values[i] * other.values[i];
    return sum;
  }
  FAR_DEVICE float dot(const Features &other) const { return sum_over_lanes<1, kTokenLanes>(own_dot(other)); }

  FAR_DEVICE void add(const Features &other, float factor) {
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) values[i] += other.values[i] * factor;
  }
};

// The sample stays in a workgroup's registers, less its mean. All threads call each method.
template <int kThreads>
class Sample {
  static constexpr int kOwn = 4, kWaves = kThreads / FAR_WAVE_SIZE;

 public:
  static constexpr int kCount = kThreads / kTokenLanes * kOwn;
  struct Memory {
    alignas(kChunkBytes) Features sums[2][kWaves][kTokenLanes];
  };

  // Evenly spaced among `count` tokens of `order`.
  FAR_DEVICE Sample(Memory &memory, const char *features, const int *order, u32 count) : memory_(memory) {
    FAR_UNROLL for (int i = 0; i < kOwn; i++) {
      tokens_[i] = Features::of(Features::load(features, order[(2 * index(i) + 1) * count / (2 * kCount)]));
    }
    mean_ = weighted_sum([](int) { return 1.0f / kCount; });
    FAR_UNROLL for (int i = 0; i < kOwn; i++) tokens_[i].add(mean_, -1.0f);
  }

  // Far tokens weigh most at the start, so that an outlier ends up on the outside.
  FAR_DEVICE Features direction() {
    Features found = normalised(weighted_sum([&](int i) {
      const u32 draw = (index(i) + 1) * (index(i) + 1) * 0x9e3779b9u;
      return tokens_[i].dot(tokens_[i]) * static_cast<float>(static_cast<int>(draw)) * 0x1p-31f;
    }));
    FAR_UNROLL for (int round = 0; round < FAR_POWER_ITERATIONS; round++) {
      found = normalised(weighted_sum([&](int i) { return tokens_[i].dot(found); }));
    }
    return found;
  }

  // These two fill values[kCount], for a barrier to publish.
  FAR_DEVICE void project(const Features &direction, float *values) const {
    const float offset = mean_.dot(direction);
    store(values, [&](int i) { return tokens_[i].dot(direction) + offset; });
  }
  FAR_DEVICE void find_squared_distances(float *values) const {
    store(values, [&](int i) { return tokens_[i].dot(tokens_[i]); });
  }

 private:
  FAR_DEVICE static u32 index(int i) { return thread_index() / kTokenLanes * kOwn + i; }

  template <class Value>
  FAR_DEVICE static void store(float *values, Value value) {
    FAR_UNROLL for (int i = 0; i < kOwn; i++) {
      const float found = value(i);
      if (thread_index() % kTokenLanes == 0) values[index(i)] = found;
    }
  }

  // By the sum of its sizes, which cannot overflow.
  FAR_DEVICE static Features normalised(const Features &direction) {
    float size = 0x1p-120f;
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) size += __builtin_fabsf(direction.values[i]);
    Features unit = {};
    unit.add(direction, fast_reciprocal(sum_over_lanes<1, kTokenLanes>(size)));
    return unit;
  }

  template <class Weight>
  FAR_DEVICE Features weighted_sum(Weight weight) {
    Features own = {}, all = {};
    FAR_UNROLL for (int i = 0; i < kOwn; i++) own.add(tokens_[i], weight(i));
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) {
      own.values[i] = sum_over_lanes<kTokenLanes, FAR_WAVE_SIZE>(own.values[i]);
    }
    buffer_ = 1 - buffer_;
    if (lane_index() < kTokenLanes) memory_.sums[buffer_][wave_index()][lane_index()] = own;
    workgroup_barrier();
    _Pragma("unroll 4") for (int wave = 0; wave < kWaves; wave++) {
      all.add(memory_.sums[buffer_][wave][lane_index() % kTokenLanes], 1.0f);
    }
    return all;
  }

  Memory &memory_;
  Features tokens_[kOwn], mean_;
  int buffer_ = 0;
};

}  // namespace far
