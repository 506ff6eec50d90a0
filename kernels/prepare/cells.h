// Sorts attn_mask into far_cells, and finds each band's depth; see faint.h.
#pragma once

#include "common/mask.h"
#include "prepare/faint.h"

namespace far {

// Some biases, by their bits. As words, 0 comes first, then what is positive, the negative by depth, -inf and a NaN.
struct BiasRange {
  static constexpr u32 kAnchor = __builtin_bit_cast(u32, -kAnchorDepth), kFaint = __builtin_bit_cast(u32, -kFaintDepth);
  static constexpr u32 kHidden = __builtin_bit_cast(u32, -kInfinity);

  u32 least = ~0u, most = 0;

  FAR_DEVICE void add(BiasRange other) { least = smaller(least, other.least), most = larger(most, other.most); }
  FAR_DEVICE bool surely_mixes() const { return least != 0 && least < kFaint; }
};

// A workgroup takes a band, and its waves take the cells in turn. A lane reads runs of keys, from a few rows.
template <Dtype kDtype, class Element>
class BandSurvey {
  static constexpr int kRun = 8, kRowLanes = FAR_MASK_BLOCK / kRun;
  static constexpr int kPassRows = FAR_WAVE_SIZE / kRowLanes, kPasses = FAR_BAND / kPassRows;
  static constexpr int kWaves = FAR_ROW_KERNEL_THREADS / FAR_WAVE_SIZE;
  static constexpr u32 kAllRows = (1 << FAR_BAND) - 1;

 public:
  FAR_DEVICE BandSurvey(const far_survey_kernel_args &args, u32 band)
      : args_(args),
        band_(band),
        first_{static_cast<int>(band / args.bands / args.mask_heads), static_cast<int>(band % args.bands * FAR_BAND),
               static_cast<int>(band / args.bands % args.mask_heads)} {}

  FAR_DEVICE void run() {
    const bool is_aligned = args_.problem.mask.has_aligned_rows && args_.problem.mask.key_stride == sizeof(Element);
    const int own_key = static_cast<int>(lane_index() % kRowLanes) * kRun;
    unsigned char *cells = args_.cells + static_cast<u64>(band_) * args_.columns;
    bool expects_bias = false;
    FAR_KEEP_LOOP for (int column = wave_index(); column < args_.columns;) {
      if (expects_bias) {  // Then one row of the next few cells will likely do, so a dense bias is hardly read.
        const int probed = column + static_cast<int>(lane_index() / kRowLanes) * kWaves;
        expects_bias = !any_lane(!read_run<false>(first_, probed * FAR_MASK_BLOCK + own_key).surely_mixes());
        if (!expects_bias) continue;
        if (own_key == 0 && probed < args_.columns) cells[probed] = FAR_MIXED_CELL;
        column += kPassRows * kWaves;
        continue;
      }
      const int key = column * FAR_MASK_BLOCK + own_key;
      const bool is_whole = is_aligned && (column + 1) * FAR_MASK_BLOCK <= args_.problem.key_length;
      const BiasRange range = is_whole ? read_cell<true>(key) : read_cell<false>(key);
      const far_cell cell = classify(range);
      if (lane_index() == 0) cells[column] = cell;
      expects_bias = !any_lane(!range.surely_mixes()) && (!args_.depths || anchored_in_wave() == kAllRows);
      column += kWaves;
    }
    if (sizeof(Element) != sizeof(BoolMask) && args_.depths) store_depth();
  }

 private:
  template <bool kIsWhole>
  FAR_DEVICE BiasRange read_cell(int key) {
    const far_forward_kernel_args &problem = args_.problem;
    BiasRange range;
    FAR_UNROLL for (int pass = 0; pass < kPasses; pass++) {
      const int index = pass * kPassRows + static_cast<int>(lane_index() / kRowLanes);
      const Row row = {first_.batch, smaller(first_.token + index, problem.query_length - 1), first_.head};
      const BiasRange run = read_run<kIsWhole>(row, key);
      const int position = row.token + problem.key_length - problem.query_length, last = problem.key_length - 1;
      const bool is_seen = smaller(key, last) >= position - problem.window_left &&
                           smaller(key + kRun - 1, last) <= position + problem.window_right;
      anchored_ |= static_cast<u32>(is_seen && run.least <= BiasRange::kAnchor) << index;
      range.add(run);
    }
    return range;
  }

  // In one load if kIsWhole. Otherwise, keys past the end repeat the last.
  template <bool kIsWhole>
  FAR_DEVICE BiasRange read_run(Row row, int key) const {
    const far_forward_kernel_args &problem = args_.problem;
    const char *mask_row = row.in(problem.mask);
    if constexpr (kIsWhole) {
      return range_of(load_as<Vector<Element, kRun>>(mask_row + static_cast<i64>(key) * sizeof(Element)));
    } else {
      Vector<u32, kRun> run;  // To pack single bytes, LLVM would select parts of results (SDWA).
      FAR_UNROLL for (int i = 0; i < kRun; i++) run[i] = read_mask<Element>(problem, mask_row, key + i);
      return range_of(run);
    }
  }

  template <class Run>
  FAR_DEVICE static BiasRange range_of(const Run &run) {
    if constexpr (sizeof(Run) == sizeof(u64)) {
      constexpr u64 kOnes = 0x0101010101010101;
      const auto bytes = bits_as<u64>(run);
      const bool has_zero = ((bytes - kOnes) & ~bytes & kOnes << 7) != 0;
      return {bytes != 0 ? 0 : BiasRange::kHidden, has_zero ? BiasRange::kHidden : 0};
    } else {
      BiasRange range;
      FAR_UNROLL for (int i = 0; i < kRun; i++) {
        const u32 bits = bits_as<u32>(mask_bias<kDtype, Element>(run[i]) + 0.0f);  // That makes 0 of -0.
        range.add({bits, bits});
      }
      return range;
    }
  }

  FAR_DEVICE far_cell classify(BiasRange range) {
    if (!any_lane(range.most != 0)) return FAR_KEPT_CELL;
    if (any_lane(range.least < BiasRange::kFaint || range.most > BiasRange::kHidden)) return FAR_MIXED_CELL;
    if (!any_lane(range.least != BiasRange::kHidden)) return FAR_HIDDEN_CELL;
    highest_faint_ = smaller(highest_faint_, range.least);
    return FAR_FAINT_CELL;
  }

  FAR_DEVICE u32 anchored_in_wave() const {
    return combine_over_wave(anchored_, [](u32 a, u32 b) { return a | b; });
  }

  FAR_DEVICE void store_depth() const {
    auto *waves = reinterpret_cast<Vector<u32, 2> *>(memory());
    Vector<u32, 2> found = {anchored_in_wave(), ~max_over_wave(~highest_faint_)};
    if (lane_index() == 0) waves[wave_index()] = found;
    workgroup_barrier();
    if (thread_index() != 0) return;
    FAR_UNROLL for (int wave = 1; wave < kWaves; wave++) {
      found = {found[0] | waves[wave][0], smaller<u32>(found[1], waves[wave][1])};
    }
    args_.depths[band_] = found[0] == kAllRows ? -bits_as<float>(static_cast<u32>(found[1])) : 0.0f;
  }

  FAR_DEVICE static Chunk *memory() {
    FAR_LDS Chunk chunks[kWaves / 2];
    return chunks;
  }

  const far_survey_kernel_args &args_;
  const u32 band_;
  const Row first_;
  u32 anchored_ = 0;  // A bit for each row.
  u32 highest_faint_ = BiasRange::kHidden;
};

}  // namespace far
