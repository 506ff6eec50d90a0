// The offset that the keys of one head of a sequence share, for residues.h.
//
// It is a mean of evenly spaced keys, weighted by 1 / length^4. That keeps it within a few lengths of the shortest, so
// whatever hidden keys hold, the correction is never much larger than the error that it is meant for. A mean that
// chance explains counts as 0, which leaves such a dQ exactly as it was.
#pragma once

#include "elements.h"
#include "work.h"

namespace far {

// A wave finds one centre. FAR_DELTA_LANES neighbouring lanes share a key.
template <Dtype kDtype, int kHeadSize>
class KeyCentre {
  static constexpr int kElements = kChunkBytes / kElementBytes<kDtype>;  // Of a chunk.
  static constexpr int kLaneChunks = divide_up(kHeadSize / kElements, FAR_DELTA_LANES);
  static constexpr int kWaveKeys = FAR_WAVE_SIZE / FAR_DELTA_LANES;
  static constexpr int kAtOnce = clamped(8 / kLaneChunks, 1, 4);  // Keys that a lane reads together.
  // The longer the sequence, the smaller dQ is beside the keys, and the closer the centre must be.
  static constexpr int kKeysPerSample = 64, kFewestSamples = 32, kMostSamples = 2048;

 public:
  FAR_DEVICE KeyCentre(const far_forward_kernel_args &problem, int entry, int head)
      : problem_(problem),
        sequence_(problem.sequences.key_offsets ? packed_keys(problem, entry) : batched_sequence(problem, entry)),
        head_(head),
        samples_(smaller(sequence_.keys, clamped(sequence_.keys / kKeysPerSample, kFewestSamples, kMostSamples))) {}

  FAR_DEVICE void find(float *centre) {
    FAR_KEEP_LOOP for (int first = 0; first < samples_; first += kAtOnce * kWaveKeys) {
      Chunk keys[kAtOnce][kLaneChunks];
      const auto sample = [&](int i) {
        return first + i * kWaveKeys + static_cast<int>(lane_index() / FAR_DELTA_LANES);
      };
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) load(keys[i], smaller(sample(i), samples_ - 1));
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) add(keys[i], sample(i) < samples_);
    }

    const float inverse = fast_reciprocal(across_keys(weights_));
    float square = 0.0f;
    FAR_UNROLL for (int i = 0; i < kLaneChunks * kElements; i++) {
      sums_[i] = across_keys(sums_[i]) * inverse;
      square += sums_[i] * sums_[i];
    }
    const float by_chance =
        across_keys(squares_) * inverse * 4 * fast_reciprocal(static_cast<float>(larger(samples_, 8)));
    const bool counts = sum_over_lanes<1, FAR_DELTA_LANES>(square) > by_chance;  // Not where no key had a weight.
    FAR_UNROLL for (int i = 0; i < kLaneChunks * kElements; i++) {
      const int channel = first_channel(i / kElements);
      if (lane_index() < FAR_DELTA_LANES && channel < problem_.head_size) {
        centre[channel + i % kElements] = counts ? sums_[i] : 0.0f;
      }
    }
  }

 private:
  FAR_DEVICE static int first_channel(int chunk) {
    return (chunk * FAR_DELTA_LANES + static_cast<int>(lane_index() % FAR_DELTA_LANES)) * kElements;
  }
  FAR_DEVICE static float across_keys(float value) { return sum_over_lanes<FAR_DELTA_LANES, FAR_WAVE_SIZE>(value); }

  // The samples take in both ends, one of which padding leaves alone.
  FAR_DEVICE void load(Chunk (&key)[kLaneChunks], int sample) const {
    const int half = samples_ / 2, step = static_cast<int>(static_cast<u32>(sequence_.keys) / samples_);
    const int token = sample < half ? sample * step : sequence_.keys - 1 - (sample - half) * step;
    const char *row = Row{sequence_.key_batch, sequence_.first_key + token, head_}.in(problem_.k);
    FAR_UNROLL for (int c = 0; c < kLaneChunks; c++) {
      const int channel = smaller(first_channel(c), problem_.head_size - kElements);
      const Chunk chunk = load_as<Chunk>(row + channel * kElementBytes<kDtype>);
      key[c] = channel == first_channel(c) ? chunk : Chunk{};
    }
  }

  // A key of zeros, or one that is not finite, has no weight.
  FAR_DEVICE void add(const Chunk (&key)[kLaneChunks], bool exists) {
    const auto element = [&](int i) { return chunk_element<kDtype>(key[i / kElements], i % kElements); };
    float square = 0.0f;
    FAR_UNROLL for (int i = 0; i < kLaneChunks * kElements; i++) square += element(i) * element(i);
    square = sum_over_lanes<1, FAR_DELTA_LANES>(square);
    const float weight = fast_reciprocal(square * square);
    if (!(exists && weight > 0.0f && weight < kInfinity)) return;
    weights_ += weight;
    squares_ += weight * square;
    FAR_UNROLL for (int i = 0; i < kLaneChunks * kElements; i++) sums_[i] += weight * element(i);
  }

  const far_forward_kernel_args &problem_;
  const Sequence sequence_;
  const int head_, samples_;
  float sums_[kLaneChunks * kElements] = {}, weights_ = 0.0f, squares_ = 0.0f;
};

}  // namespace far
