// The centres of Q, K and V, and the units of V's channels. Any would be correct, so a sample of tokens is enough.
#pragma once

#include "common/entry.h"
#include "common/sampling.h"
#include "int8/heads.h"

namespace far {

// A workgroup takes one head of one tensor: first those of Q, and then K and V of each stored head.
template <Dtype kDtype, int kHeadSize>
class Centres {
  static constexpr int kThreads = FAR_CENTRE_THREADS(kHeadSize), kParts = FAR_CENTRE_PARTS;
  static constexpr int kNoToken = -1;
  enum Tensor { kQ, kK, kV };

  struct Memory {
    i64 offsets[FAR_CENTRE_SAMPLES];  // From the head's first token.
    u32 is_present[FAR_CENTRE_SAMPLES];
    float means[kParts][kHeadSize];
    float centre[kHeadSize], log_spreads[kHeadSize];
  };

  // A thread takes some channels of one part, whose samples come from all over the head. This kernel's time is all
  // latency, so they are read at once.
  static constexpr int kPartSamples = FAR_CENTRE_SAMPLES / kParts;
  struct Samples {
    Piece<kDtype> pieces[kPartSamples];
    u32 present;  // A bit for each.
  };

 public:
  FAR_DEVICE explicit Centres(const far_int8_kernel_args &args)
      : problem_(args.problem),
        block_(problem_.first_block + block_index()),
        tensor_(block_ < Head::count(args) ? kQ : kK + (block_ - Head::count(args)) % 2),
        head_(args, tensor_ == kQ ? block_ : (block_ - Head::count(args)) / 2 * problem_.shared_heads) {}

  FAR_DEVICE void run() const {
    FAR_LDS Memory memory;
    follow_previous_stage();
    for (u32 i = thread_index(); i < FAR_CENTRE_SAMPLES; i += kThreads) {
      const int token = draw(i);
      memory.offsets[i] = address_of(larger(token, 0)) - address_of(0);
      memory.is_present[i] = token != kNoToken;
    }
    workgroup_barrier();

    const Samples samples = load(memory);
    const bool has_channel = thread_index() < kHeadSize;
    const float centre = middle_mean(memory, samples, [](float value, int) { return value; });
    float *const destination = tensor_ == kQ ? head_.template query_centre<kHeadSize>()
                                             : head_.template centre<kHeadSize>(FAR_KEY_CENTRE + tensor_ - kK);
    if (has_channel) destination[thread_index()] = memory.centre[thread_index()] = centre;
    if (tensor_ != kV) return;
    workgroup_barrier();

    const float spread = middle_mean(
        memory, samples, [&](float value, int channel) { return __builtin_fabsf(value - memory.centre[channel]); });
    if (has_channel) memory.log_spreads[thread_index()] = spread > FAR_LEAST_RANGE ? fast_log2(spread) : kNan;
    workgroup_barrier();
    if (has_channel) head_.template centre<kHeadSize>(FAR_VALUE_UNITS)[thread_index()] = larger(spread, usual(memory));
  }

 private:
  // In place of a hidden key, the first of its stretch that is not.
  FAR_DEVICE int draw(u32 sample) const {
    if (tensor_ == kQ) return static_cast<int>(far_sample_place(sample, FAR_CENTRE_SAMPLES, head_.rows()));
    const auto counts = [&](int key) { return head_.template key_bias<kDtype>(key) > FAR_FAINTEST_SAMPLE; };
    const auto start = [&](u64 stretch) {
      return static_cast<int>(stretch * problem_.key_length / FAR_CENTRE_SAMPLES);
    };
    const int drawn = static_cast<int>(far_sample_place(sample, FAR_CENTRE_SAMPLES, problem_.key_length));
    if (counts(drawn)) return drawn;
    FAR_KEEP_LOOP for (int key = start(sample); key < start(sample + 1); key++) {
      if (counts(key)) return key;
    }
    return kNoToken;
  }

  FAR_DEVICE static u32 own_part() { return thread_index() / (kHeadSize / kPiece); }
  FAR_DEVICE static int own_channel() { return static_cast<int>(thread_index() * kPiece % kHeadSize); }

  FAR_DEVICE const char *address_of(int token) const {
    return tensor_ == kQ ? head_.row(token).in(problem_.q)
                         : head_.key(token).in(tensor_ == kK ? problem_.k : problem_.v);
  }

  FAR_DEVICE Samples load(const Memory &memory) const {
    const int size = tensor_ == kV ? problem_.value_head_size : problem_.head_size;
    const char *const first = address_of(0);
    Samples samples;
    samples.present = 0;
    FAR_UNROLL for (int i = 0; i < kPartSamples; i++) {
      const u32 sample = i * kParts + own_part();
      samples.pieces[i] = Piece<kDtype>::load(first + memory.offsets[sample], own_channel(), size);
      samples.present |= memory.is_present[sample] << i;
    }
    return samples;
  }

  // Of term(value, channel), for the channel of this thread's number. Parts that are empty or not finite do not count.
  template <class Term>
  FAR_DEVICE static float middle_mean(Memory &memory, const Samples &samples, Term term) {
    const float own_share = fast_reciprocal(static_cast<float>(count_bits(samples.present)));
    FAR_UNROLL for (int c = 0; c < kPiece; c++) {
      float sum = samples.present ? 0.0f : kNan;
      FAR_UNROLL for (int i = 0; i < kPartSamples; i++) {
        sum += samples.present >> i & 1 ? term(samples.pieces[i][c], own_channel() + c) * own_share : 0.0f;
      }
      memory.means[own_part()][own_channel() + c] = sum;
    }
    workgroup_barrier();

    float means[kParts], total = 0.0f;
    int count = 0;
    FAR_UNROLL for (int part = 0; part < kParts; part++) {
      const float mean = memory.means[part][thread_index() % kHeadSize];
      const bool counts = __builtin_fabsf(mean) < kInfinity;
      means[part] = counts ? mean : kInfinity;
      count += counts;
    }
    sort(means);
    const int first = count / 4, end = count - first;
    const float share = fast_reciprocal(static_cast<float>(end - first));
    FAR_UNROLL for (int rank = 0; rank < kParts; rank++) total +=
        rank >= first && rank < end ? means[rank] * share : 0.0f;
    return total;
  }

  // Odd-even transposition.
  FAR_DEVICE static void sort(float (&values)[kParts]) {
    FAR_KEEP_LOOP for (int round = 0; round < kParts / 2; round++) {
      FAR_UNROLL for (int first = 0; first < 2; first++) {
        FAR_UNROLL for (int i = first; i + 1 < kParts; i += 2) {
          const float least = -fast_max(-values[i], -values[i + 1]);
          values[i + 1] = fast_max(values[i], values[i + 1]);
          values[i] = least;
        }
      }
    }
  }

  // The geometric mean of the spreads. No unit is smaller, since a channel may be quiet in the sample alone.
  FAR_DEVICE static float usual(const Memory &memory) {
    float sum = 0.0f, count = 0.0f;
    FAR_UNROLL for (int first = 0; first < kHeadSize; first += FAR_WAVE_SIZE) {
      const float own = memory.log_spreads[first + lane_index()];
      sum += own < kInfinity ? own : 0.0f;
      count += own < kInfinity ? 1.0f : 0.0f;
    }
    count = larger(sum_over_lanes<1, FAR_WAVE_SIZE>(count), 1.0f);
    return fast_exp2(sum_over_lanes<1, FAR_WAVE_SIZE>(sum) * fast_reciprocal(count));
  }

  const far_forward_kernel_args &problem_;
  const u32 block_;
  const int tensor_;
  const Head head_;
};

}  // namespace far
