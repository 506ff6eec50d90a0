// The direction in which a sample of tokens' features spreads most, by power iteration. One wave finds it.
#pragma once

#include "common/sampling.h"
#include "sparse/side.h"

namespace far {

constexpr int kLaneFeatures = kChunkElements<kHalfBytes>;
constexpr int kTokenLanes = FAR_FEATURES / kLaneFeatures;  // Neighbours, with a chunk each.

// A lane's part of a token, of a sum of tokens or of a direction.
struct alignas(kChunkBytes) Features {
  float values[kLaneFeatures];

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

  FAR_DEVICE void add(const Features &other, float factor) {
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) values[i] += other.values[i] * factor;
  }

  FAR_DEVICE void add_up_over_wave() {
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) values[i] =
        sum_over_lanes<kTokenLanes, FAR_WAVE_SIZE>(values[i]);
  }
};

// Each lane has a token, and shares it with its neighbours: its slot i holds a chunk of the token of the lane whose
// number differs from its own by the bits of i.
FAR_DEVICE void load_slots(Chunk (&slots)[kTokenLanes], const char *features, u32 own_token) {
  FAR_UNROLL for (u32 i = 0; i < kTokenLanes; i++) {
    const u32 token = i == 0 ? own_token : word_from_lane_xor(own_token, i);
    slots[i] = load_as<Chunk>(features + (token * kFeatureBytes + lane_index() % kTokenLanes * kChunkBytes));
  }
}

// Adds up term(slot) over the chunks of this lane's token.
template <class Term>
FAR_DEVICE float sum_over_token(Term term) {
  float sums[kTokenLanes];
  FAR_UNROLL for (int i = 0; i < kTokenLanes; i++) sums[i] = term(i);
  FAR_UNROLL for (int half = kTokenLanes / 2; half > 0; half /= 2) {
    FAR_UNROLL for (int i = 0; i < half; i++) sums[i] += from_lane_xor(sums[i + half], half);
  }
  return sums[0];
}

// Tokens from all over a node, which is its own sample if it has kCount. They wait in LDS, each for the lanes that
// loaded it: widened, they would fill the registers.
class Sample {
 public:
  static constexpr int kCount = FAR_SPARSE_KEYS, kParts = kCount / FAR_WAVE_SIZE;

  struct Memory {
    Chunk slots[kParts][kTokenLanes][FAR_WAVE_SIZE];
    int tokens[kCount];

    // The results, for a barrier to publish.
    alignas(kChunkBytes) float projections[kCount];
    Features direction[kTokenLanes];
  };

  // Of the lane's token in a part.
  FAR_DEVICE static u32 number(int part) { return part * FAR_WAVE_SIZE + lane_index(); }

  FAR_DEVICE Sample(Memory &memory, const char *features, const int *order, u32 count) : memory_(memory) {
    FAR_UNROLL for (int part = 0; part < kParts; part++) {
      const int token = order[far_sample_place(number(part), kCount, count)];
      Chunk slots[kTokenLanes];
      load_slots(slots, features, token);
      memory.tokens[number(part)] = token;
      FAR_UNROLL for (int i = 0; i < kTokenLanes; i++) {
        memory.slots[part][i][lane_index()] = slots[i];
        mean_.add(Features::of(slots[i]), 1.0f / kCount);
      }
    }
    mean_.add_up_over_wave();
  }

  // Returns the largest squared distance of one of this lane's tokens from the mean.
  FAR_DEVICE float study() {
    float farthest = 0.0f;
    // Far tokens weigh most at the start, so that an outlier ends up on the outside.
    Features direction = weighted_sum([&](int part, const Features *slots) {
      const float square = sum_over_token([&](int i) { return slots[i].own_dot(slots[i]); });
      const u32 draw = (number(part) + 1) * (number(part) + 1) * 0x9e3779b9u;
      farthest = fast_max(farthest, square);
      return square * static_cast<float>(static_cast<int>(draw)) * 0x1p-31f;
    });
    FAR_KEEP_LOOP for (int round = 0; round < FAR_POWER_ITERATIONS; round++) {
      direction = weighted_sum([&](int, const Features *slots) {
        return sum_over_token([&](int i) { return slots[i].own_dot(direction); });
      });
    }
    FAR_KEEP_LOOP for (int part = 0; part < kParts; part++) {
      memory_.projections[number(part)] =
          sum_over_token([&](int i) { return Features::of(memory_.slots[part][i][lane_index()]).own_dot(direction); });
    }
    if (lane_index() < kTokenLanes) memory_.direction[lane_index()] = direction;
    return farthest;
  }

 private:
  // Of the tokens less their mean, each times weight(part, slots). It is divided by the sum of its sizes, which cannot
  // overflow.
  template <class Weight>
  FAR_DEVICE Features weighted_sum(Weight weight) const {
    Features total = {}, unit = {};
    FAR_KEEP_LOOP for (int part = 0; part < kParts; part++) {
      Features slots[kTokenLanes];
      FAR_UNROLL for (int i = 0; i < kTokenLanes; i++) {
        slots[i] = Features::of(memory_.slots[part][i][lane_index()]);
        slots[i].add(mean_, -1.0f);
      }
      const float own = weight(part, slots);
      FAR_UNROLL for (u32 i = 0; i < kTokenLanes; i++) total.add(slots[i], i == 0 ? own : from_lane_xor(own, i));
    }
    total.add_up_over_wave();
    float size = 0x1p-120f;
    FAR_UNROLL for (int i = 0; i < kLaneFeatures; i++) size += __builtin_fabsf(total.values[i]);
    unit.add(total, fast_reciprocal(sum_over_lanes<1, kTokenLanes>(size)));
    return unit;
  }

  Memory &memory_;
  Features mean_ = {};
};

}  // namespace far
