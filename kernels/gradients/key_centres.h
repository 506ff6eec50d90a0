// The offset that the keys of one head of a sequence share, for gradients/residues.h.
//
// It is a mean of evenly spaced keys that the window and the masks show, weighted by 1 / length^4. That keeps it within
// a few lengths of the shortest, so whatever the others hold, the correction is not much larger than the error that it
// is meant for. If masks hide every sample from a head of the group, its own keys may be far shorter, so all keys are
// taken. A mean that chance explains among so many samples counts as 0, which leaves such a dQ exactly as it was.
#pragma once

#include "common/elements.h"
#include "common/mask.h"
#include "common/work.h"

namespace far {

// A workgroup finds one centre. kKeyLanes neighbouring lanes share a key, which keeps the registers as few as the
// deltas take.
template <Dtype kDtype, int kHeadSize>
class KeyCentre {
  static constexpr int kElements = kChunkBytes / kElementBytes<kDtype>;  // Of a chunk.
  static constexpr int kChunks = kHeadSize / kElements;
  static constexpr int kKeyLanes = kChunks <= 8 ? 8 : kChunks <= 16 ? 16 : 32;
  static constexpr int kLaneChunks = divide_up(kChunks, kKeyLanes), kLaneChannels = kLaneChunks * kElements;
  static constexpr int kKeysTogether = FAR_ROW_KERNEL_THREADS / kKeyLanes;
  static constexpr int kAtOnce = 2;  // Keys that a lane reads together.
  // The longer the sequence, the smaller dQ is beside the keys, and the closer the centre must be.
  static constexpr int kKeysPerSample = 64, kFewestSamples = 32, kMostSamples = 2048;

  // A lane's sums, each term times its key's weight: of its channels, of 1, and of the squared length.
  enum { kWeights = kLaneChannels, kSquares, kSums };

  // Of one sample. A key's lanes share out the group's heads, and a lane has a bit for each of its own.
  struct Sight {
    bool is_seen = false;
    u32 blind_heads = 0;
  };

 public:
  FAR_DEVICE KeyCentre(const far_forward_kernel_args &problem, int entry, int head)
      : problem_(problem),
        sequence_(problem.sequences.key_offsets ? varlen_keys(problem, entry) : batched_sequence(problem, entry)),
        head_(head),
        keys_(smaller(sequence_.keys, queries(problem, entry) + problem.window_left)),
        samples_(smaller(keys_, clamped(keys_ / kKeysPerSample, kFewestSamples, kMostSamples))) {}

  FAR_DEVICE void find(float *centre) {
    const bool is_masked = problem_.mask.data || problem_.block_mask.data;
    FAR_KEEP_LOOP for (;; samples_ = keys_) {
      add_samples();
      gather();
      if (!is_masked || samples_ == keys_ || !any_lane(blind_heads_ != 0)) break;
      workgroup_barrier();  // The next gather overwrites the totals.
    }
    if (wave_index() != 0) return;

    const float inverse = fast_reciprocal(sums_[kWeights]);
    float square = 0.0f;
    FAR_UNROLL for (int i = 0; i < kLaneChannels; i++) {
      sums_[i] *= inverse;
      square += sums_[i] * sums_[i];
    }
    const float by_chance = sums_[kSquares] * inverse * 4 * fast_reciprocal(static_cast<float>(larger(samples_, 8)));
    const bool counts = sum_over_lanes<1, kKeyLanes>(square) > by_chance;  // Not where no key had a weight.
    FAR_UNROLL for (int i = 0; i < kLaneChannels; i++) {
      const int channel = first_channel(i / kElements);
      if (lane_index() < kKeyLanes && channel < problem_.head_size) {
        centre[channel + i % kElements] = counts ? sums_[i] : 0.0f;
      }
    }
  }

 private:
  FAR_DEVICE static int queries(const far_forward_kernel_args &problem, int entry) {
    const int *offsets = problem.sequences.query_offsets;
    if (!offsets) return problem.query_length;
    const int first = clamped(offsets[entry], 0, problem.query_length);
    return clamped(offsets[entry + 1], first, problem.query_length) - first;
  }

  FAR_DEVICE static int first_channel(int chunk) {
    return (chunk * kKeyLanes + static_cast<int>(lane_index() % kKeyLanes)) * kElements;
  }

  FAR_DEVICE void add_samples() {
    FAR_UNROLL for (int i = 0; i < kSums; i++) sums_[i] = 0.0f;
    blind_heads_ = ~0u;
    FAR_KEEP_LOOP for (int first = 0; first < samples_; first += kAtOnce * kKeysTogether) {
      Chunk keys[kAtOnce][kLaneChunks];
      const auto sample = [&](int i) {
        return first + i * kKeysTogether + static_cast<int>(thread_index() / kKeyLanes);
      };
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) load(keys[i], key_of(sample(i)));
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) add(keys[i], sample(i) < samples_, sight_of(key_of(sample(i))));
    }
  }

  // Adds up over the workgroup's keys, in a fixed order. The first wave gets the sums, and all get the blind heads.
  FAR_DEVICE void gather() {
    constexpr int kWaves = FAR_ROW_KERNEL_THREADS / FAR_WAVE_SIZE;
    struct Totals {
      float sums[kSums][kKeyLanes];
      u32 blind_heads[kKeyLanes];
    };
    FAR_LDS Totals waves[kWaves];
    FAR_UNROLL for (int i = 0; i < kSums; i++) {
      sums_[i] = sum_over_lanes<kKeyLanes, FAR_WAVE_SIZE>(sums_[i]);
      if (lane_index() < kKeyLanes) waves[wave_index()].sums[i][lane_index()] = sums_[i];
    }
    FAR_UNROLL for (u32 lanes = kKeyLanes; lanes < FAR_WAVE_SIZE; lanes *= 2) {
      blind_heads_ &= bits_as<u32>(from_lane_xor(bits_as<float>(blind_heads_), lanes));
    }
    if (lane_index() < kKeyLanes) waves[wave_index()].blind_heads[lane_index()] = blind_heads_;
    workgroup_barrier();
    FAR_UNROLL for (const Totals &wave : waves) blind_heads_ &= wave.blind_heads[lane_index() % kKeyLanes];
    if (wave_index() != 0) return;
    FAR_KEEP_LOOP for (int wave = 1; wave < kWaves; wave++) {
      FAR_UNROLL for (int i = 0; i < kSums; i++) sums_[i] += waves[wave].sums[i][lane_index() % kKeyLanes];
    }
  }

  // The samples take in both ends, one of which padding leaves alone.
  FAR_DEVICE int key_of(int wanted) const {
    const int sample = smaller(wanted, samples_ - 1);
    const int half = samples_ / 2, step = static_cast<int>(static_cast<u32>(keys_) / samples_);
    return sequence_.keys - (sample < half ? keys_ - sample * step : 1 + (sample - half) * step);
  }

  // A head is judged by the query on the key's diagonal, which causal, banded and blocked masks all keep, and by the
  // one half the queries away.
  FAR_DEVICE Sight sight_of(int key) const {
    const int queries = problem_.query_length;
    const float place = static_cast<float>(key - (sequence_.keys - keys_)) + 0.5f;
    const float share = place * fast_reciprocal(static_cast<float>(keys_));
    const int token = smaller(static_cast<int>(share * static_cast<float>(queries)), queries - 1);
    const int opposite = token < queries / 2 ? token + queries / 2 : token - queries / 2;
    const int members = problem_.mask.head_stride != 0 || problem_.block_mask.head_stride != 0 ? problem_.group : 1;
    Sight sight;
    FAR_KEEP_LOOP for (int member = lane_index() % kKeyLanes; member < members; member += kKeyLanes) {
      const int head = head_ * problem_.group + member;
      const bool is_on_diagonal = sees({sequence_.entry, token, head}, key);
      const bool is_seen = sees({sequence_.entry, opposite, head}, key) || is_on_diagonal;
      sight.is_seen |= is_seen;
      sight.blind_heads = sight.blind_heads << 1 | !is_seen;
    }
    return sight;
  }

  // A low finite bias hides a key too. A NaN does not, or it would change the bits of the group's other heads.
  FAR_DEVICE bool sees(Row row, int key) const {
    constexpr float kHidingBias = -16.0f;
    bool is_hidden = problem_.block_mask.data && !block_is_seen(problem_, row, key);
    with_mask_element(problem_.mask.kind, [&](auto element) {
      const u32 bits = read_mask<decltype(element)>(problem_, row.in(problem_.mask), key);
      is_hidden |= mask_bias<kDtype, decltype(element)>(bits) <= kHidingBias;
    });
    return !is_hidden;
  }

  FAR_DEVICE void load(Chunk (&key)[kLaneChunks], int token) const {
    const char *row = Row{sequence_.key_batch, sequence_.first_key + token, head_}.in(problem_.k);
    FAR_UNROLL for (int c = 0; c < kLaneChunks; c++) {
      const int channel = smaller(first_channel(c), problem_.head_size - kElements);
      const Chunk chunk = load_as<Chunk>(row + channel * kElementBytes<kDtype>);
      key[c] = channel == first_channel(c) ? chunk : Chunk{};
    }
  }

  // A key of zeros, or one that is not finite, has no weight.
  FAR_DEVICE void add(const Chunk (&key)[kLaneChunks], bool exists, Sight sight) {
    const auto element = [&](int i) { return chunk_element<kDtype>(key[i / kElements], i % kElements); };
    float square = 0.0f;
    FAR_UNROLL for (int i = 0; i < kLaneChannels; i++) square += element(i) * element(i);
    square = sum_over_lanes<1, kKeyLanes>(square);
    const float weight = fast_reciprocal(square * square);
    const bool is_seen = sum_over_lanes<1, kKeyLanes>(sight.is_seen ? 1.0f : 0.0f) > 0.0f;
    if (!(exists && is_seen && weight > 0.0f && weight < kInfinity)) return;
    blind_heads_ &= sight.blind_heads;
    sums_[kWeights] += weight;
    sums_[kSquares] += weight * square;
    FAR_UNROLL for (int i = 0; i < kLaneChannels; i++) sums_[i] += weight * element(i);
  }

  const far_forward_kernel_args &problem_;
  const Sequence sequence_;
  const int head_;
  const int keys_;  // The sequence's last ones, which some row's window reaches.
  int samples_;
  float sums_[kSums];
  u32 blind_heads_;  // As in Sight, to every sample that had a weight.
};

}  // namespace far
