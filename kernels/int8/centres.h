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
    int tokens[FAR_CENTRE_SAMPLES];
    float means[kParts][kHeadSize];
    float centre[kHeadSize], log_spreads[kHeadSize];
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
    for (u32 i = thread_index(); i < FAR_CENTRE_SAMPLES; i += kThreads) memory.tokens[i] = draw(i);
    workgroup_barrier();

    const bool has_channel = thread_index() < kHeadSize;
    const float centre = middle_mean(memory, [](float value, int) { return value; });
    float *const destination = tensor_ == kQ ? head_.template query_centre<kHeadSize>()
                                             : head_.template centre<kHeadSize>(FAR_KEY_CENTRE + tensor_ - kK);
    if (has_channel) destination[thread_index()] = memory.centre[thread_index()] = centre;
    if (tensor_ != kV) return;
    workgroup_barrier();

    const float spread =
        middle_mean(memory, [&](float value, int channel) { return __builtin_fabsf(value - memory.centre[channel]); });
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

  // Of term(value, channel), for the channel of this thread's number. Parts that are empty or not finite do not count.
  template <class Term>
  FAR_DEVICE float middle_mean(Memory &memory, Term term) const {
    average_parts(memory, term);
    workgroup_barrier();
    float means[kParts], total = 0.0f;
    int count = 0;
    FAR_UNROLL for (int part = 0; part < kParts; part++) {
      const float mean = memory.means[part][thread_index() % kHeadSize];
      const bool counts = __builtin_fabsf(mean) < kInfinity;
      means[part] = counts ? mean : kInfinity;
      count += counts;
    }
    const int first = count / 4, end = count - first;
    const float share = fast_reciprocal(static_cast<float>(end - first));
    FAR_UNROLL for (int part = 0; part < kParts; part++) {
      int rank = 0;
      FAR_UNROLL for (int other = 0; other < kParts; other++) {
        rank += other < part ? means[other] <= means[part] : means[other] < means[part];
      }
      total += rank >= first && rank < end ? means[part] * share : 0.0f;
    }
    return total;
  }

  // A thread takes some channels of one part, whose samples come from all over the head.
  template <class Term>
  FAR_DEVICE void average_parts(Memory &memory, Term term) const {
    constexpr int kAtOnce = 8, kPartSamples = FAR_CENTRE_SAMPLES / kParts;
    const u32 part = thread_index() / (kHeadSize / kPiece);
    const int channel = static_cast<int>(thread_index() * kPiece % kHeadSize);
    const far_kernel_tensor keys = tensor_ == kK ? problem_.k : problem_.v;
    const int size = tensor_ == kV ? problem_.value_head_size : problem_.head_size;
    float sums[kPiece] = {}, count = 0.0f;
    FAR_KEEP_LOOP for (int first = 0; first < kPartSamples; first += kAtOnce) {
      FAR_UNROLL for (int i = first; i < first + kAtOnce; i++) {
        const int token = memory.tokens[i * kParts + part], read = larger(token, 0);
        float values[kPiece];
        load_piece<kDtype>(values, tensor_ == kQ ? head_.row(read).in(problem_.q) : head_.key(read).in(keys), channel,
                           size);
        count += token != kNoToken ? 1.0f / kPartSamples : 0.0f;
        FAR_UNROLL for (int c = 0; c < kPiece; c++) {
          sums[c] += token != kNoToken ? term(values[c], channel + c) * (1.0f / kPartSamples) : 0.0f;
        }
      }
    }
    FAR_UNROLL for (int c = 0; c < kPiece; c++) memory.means[part][channel + c] = sums[c] * fast_reciprocal(count);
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
