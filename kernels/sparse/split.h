// One level of the ordering. A workgroup takes a node, a stretch of one head's order, and divides it between its two
// children along the direction in which its tokens differ most.
//
// The children's sizes are fixed, so only the boundary matters, and no sort is needed. Tokens fall into bins by their
// projection, the counts show which bin holds the boundary, and that one is divided in its old order.
#pragma once

#include "sparse/direction.h"

namespace far {

template <int kWaves>
class Split {
  static constexpr int kThreads = kWaves * FAR_WAVE_SIZE, kSamples = Sample::kCount;
  static constexpr int kBins = 256, kLaneBins = kBins / FAR_WAVE_SIZE;

  struct Memory {
    alignas(kChunkBytes) u32 counts[kWaves][kBins];
    Sample::Memory sample;
    float bounds[2];  // The bins divide what lies between them, but for the first and the last.
  };

 public:
  FAR_DEVICE explicit Split(const far_sparse_kernel_args &args)
      : args_(args),
        side_(args),
        begin_(boundary(0)),
        middle_(boundary(1)),
        end_(boundary(2)),
        order_(side_.of_head(side_->order)),
        next_order_(side_.of_head(side_->next_order)),
        bins_(side_.of_head(side_->bins)),
        features_(side_.of_head(side_->features, kFeatureBytes)) {}

  FAR_DEVICE void run() {
    if (middle_ == begin_ || middle_ == end_) {
      for (int place = begin_ + static_cast<int>(thread_index()); place < end_; place += kThreads) {
        next_order_[place] = order_[place];
      }
      return;
    }
    FAR_LDS Memory memory;
    for (u32 bin = lane_index(); bin < kBins; bin += FAR_WAVE_SIZE) memory.counts[wave_index()][bin] = 0;
    if (wave_index() == 0) study_sample(memory);
    workgroup_barrier();
    if (wave_index() == 0) rank_sample(memory);
    if (end_ - begin_ == kSamples) return;
    workgroup_barrier();

    const Stretch own = Stretch{begin_, end_}.of_wave(kWaves);
    fill_bins(memory, own);
    workgroup_barrier();
    move_tokens(own, find_cut(memory));
  }

 private:
  // Where the node starts, is divided and ends. Down to single units, the nodes of a level share them out evenly.
  FAR_DEVICE int boundary(int which) const {
    const far_order_extent extent = side_.extent();
    const u32 unit = side_.is_of_keys() ? FAR_SPARSE_KEYS : FAR_SPARSE_ROWS, half = 2 * side_.block + which;
    const u32 first = extent.protected_count / unit, units = divide_up(extent.count, unit) - first;
    const u32 place = side_->span != 0 ? half * side_->span / 2
                                       : (first + static_cast<u32>(u64{half} * units >> (side_->level + 1))) * unit;
    return uniform(clamped(static_cast<int>(place), extent.protected_count, extent.count));
  }

  FAR_DEVICE void study_sample(Memory &memory) const {
    const u32 farthest = bits_as<u32>(Sample(memory.sample, features_, order_ + begin_, end_ - begin_).study());
    if (!side_.is_of_keys() || side_->span != FAR_SPARSE_KEYS) return;

    const float log_radius = 0.5f * fast_log2(bits_as<float>(max_over_wave(farthest)) + 0x1p-40f);
    const float bonus = FAR_RADIUS_WEIGHT * fast_exp2(log_radius) + FAR_LOG_RADIUS_WEIGHT * kLn2 * log_radius;
    if (lane_index() == 0) args_.block_bonuses[static_cast<i64>(side_.head) * args_.key_blocks + side_.block] = bonus;
  }

  // That sorts a node which is its own sample. For any other, the bounds are a quarter of the sample to each side of
  // where the boundary should be.
  FAR_DEVICE void rank_sample(Memory &memory) const {
    const int expected = static_cast<int>(static_cast<u32>(middle_ - begin_) * kSamples / (end_ - begin_));
    FAR_UNROLL for (int part = 0; part < Sample::kParts; part++) {
      const float own = memory.sample.projections[Sample::number(part)];
      int rank = 0;
      _Pragma("unroll 16") for (u32 other = 0; other < kSamples; other++) {
        const float theirs = memory.sample.projections[other];
        rank += other < Sample::number(part) ? theirs <= own : theirs < own;
      }
      if (end_ - begin_ == kSamples) next_order_[begin_ + rank] = memory.sample.tokens[Sample::number(part)];
      if (rank == larger(expected - kSamples / 4, 0)) memory.bounds[0] = own;
      if (rank == smaller(expected + kSamples / 4, kSamples - 1)) memory.bounds[1] = own;
    }
  }

  // The lane that writes a bin is the one that reads it again.
  FAR_DEVICE void fill_bins(Memory &memory, Stretch own) const {
    const Features direction = memory.sample.direction[lane_index() % kTokenLanes];
    const float low = memory.bounds[0], scale = (kBins - 3) * fast_reciprocal(memory.bounds[1] - low + 0x1p-60f);
    const auto token_at = [&](int first) { return order_[smaller(first + static_cast<int>(lane_index()), end_ - 1)]; };
    constexpr int kParts = Sample::kParts;  // In flight together.
    u32 tokens[kParts];
    FAR_UNROLL for (int part = 0; part < kParts; part++) tokens[part] = token_at(own.begin + part * FAR_WAVE_SIZE);
    FAR_KEEP_LOOP for (int first = own.begin; first < own.end; first += kSamples) {
      Chunk slots[kParts][kTokenLanes];
      FAR_UNROLL for (int part = 0; part < kParts; part++) {
        load_slots(slots[part], features_, tokens[part]);
        tokens[part] = token_at(first + kSamples + part * FAR_WAVE_SIZE);
      }
      FAR_UNROLL for (int part = 0; part < kParts; part++) {
        const float projection = sum_over_token([&](int i) { return Features::of(slots[part][i]).own_dot(direction); });
        const auto bin = static_cast<u32>(smaller(larger(0.0f, (projection - low) * scale + 1.5f), kBins - 1.0f));
        const int place = first + static_cast<int>(Sample::number(part));
        if (place >= own.end) continue;
        bins_[place] = bin;
        add_in_lds(&memory.counts[wave_index()][bin], 1);
      }
    }
  }

  struct Cut {
    u32 bin;        // That of the boundary,
    int wanted;     // and how many of its tokens go left.
    int met, left;  // In the earlier waves: its tokens, and all that go left.
  };

  // Each wave works it out for itself, with a few neighbouring bins to a lane.
  FAR_DEVICE Cut find_cut(const Memory &memory) const {
    u32 all[kLaneBins] = {}, earlier[kLaneBins] = {}, total = 0;
    _Pragma("unroll 4") for (int wave = 0; wave < kWaves; wave++) {
      FAR_UNROLL for (int i = 0; i < kLaneBins; i++) {
        const u32 count = memory.counts[wave][lane_index() * kLaneBins + i];
        all[i] += count;
        earlier[i] += wave < wave_index() ? count : 0;
        total += count;
      }
    }
    u32 before = 0;
    FAR_UNROLL for (u32 lanes = 1; lanes < FAR_WAVE_SIZE; lanes *= 2) {
      const u32 other = word_from_lane_xor(total, lanes);
      before += (lane_index() & lanes) != 0 ? other : 0;
      total += other;
    }
    const u32 room = middle_ - begin_;
    u32 bins_below = 0, below = 0, earlier_below = 0, met = 0;
    FAR_UNROLL for (int i = 0; i < kLaneBins; i++) {
      const bool fits = before + all[i] <= room;
      bins_below += fits;
      below += fits ? all[i] : 0;
      earlier_below += fits ? earlier[i] : 0;
      met += !fits && before <= room ? earlier[i] : 0;
      before += all[i];
    }
    const u32 wanted = room - sum_over_wave(below);
    met = sum_over_wave(met);
    return {sum_over_wave(bins_below), static_cast<int>(wanted), static_cast<int>(met),
            static_cast<int>(sum_over_wave(earlier_below) + smaller(met, wanted))};
  }

  FAR_DEVICE void move_tokens(Stretch own, Cut cut) const {
    constexpr int kAtOnce = kWaves == 1 ? 4 : 8;  // Its time is all latency.
    FAR_KEEP_LOOP for (int first = own.begin; first < own.end; first += kAtOnce * FAR_WAVE_SIZE) {
      const auto place = [&](int i) { return first + i * FAR_WAVE_SIZE + static_cast<int>(lane_index()); };
      int tokens[kAtOnce];
      u32 bins[kAtOnce];
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
        tokens[i] = place(i) < own.end ? order_[place(i)] : 0;
        bins[i] = place(i) < own.end ? bins_[place(i)] : kBins;
      }
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
        const u64 in_cut = ballot(bins[i] == cut.bin);
        const bool goes_left =
            bins[i] < cut.bin || (bins[i] == cut.bin && cut.met + votes_before_lane(in_cut) < cut.wanted);
        const u64 going_left = ballot(goes_left);
        const int left = cut.left + votes_before_lane(going_left);
        if (place(i) < own.end) next_order_[goes_left ? begin_ + left : middle_ + place(i) - begin_ - left] = tokens[i];
        cut.met += count_bits(in_cut);
        cut.left += count_bits(going_left);
      }
    }
  }

  const far_sparse_kernel_args &args_;
  const Side side_;
  const int begin_, middle_, end_;
  const int *const order_;
  int *const next_order_;
  unsigned char *const bins_;
  const char *const features_;
};

}  // namespace far
