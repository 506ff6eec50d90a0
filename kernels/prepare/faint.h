// When a finite bias hides a key as surely as -inf does.
//
// A bias from -kAnchorDepth up anchors its row: the row's maximum is then at least that, less the reach, which bounds
// every score's size. A faint bias, one below -kFaintDepth, leaves a weight of exactly 0 if it lies deeper than twice
// the anchor's depth and four reaches; half of each would do, but for rounding. A row with no anchor needs its faint
// keys: if all of its biases are the lowest finite value, it still averages them.
#pragma once

#include "common/lanes.h"
#include "common/work.h"

namespace far {

constexpr float kAnchorDepth = 1024.0f, kFaintDepth = 4096.0f;
constexpr float kBottomlessDepth = 0x1p126f;  // No reach is needed: one that mattered would overflow fp32.

FAR_DEVICE bool depends_on_reach(float depth) { return depth > 0.0f && depth < kBottomlessDepth; }

// A workgroup finds the longest row in a part of q or of k, unless no band needs that. As words, NaN is the largest.
template <Dtype kDtype>
FAR_DEVICE void find_reach(const far_survey_kernel_args &args) {
  constexpr u32 kRowLanes = 8, kWaves = FAR_ROW_KERNEL_THREADS / FAR_WAVE_SIZE;
  constexpr int kElements = kChunkElements<kElementBytes<kDtype>>;
  const far_forward_kernel_args &problem = args.problem;
  bool is_needed = false;
  const u32 bands = args.mask_batch * args.mask_heads * args.bands;
  for (u32 band = thread_index(); band < bands; band += FAR_ROW_KERNEL_THREADS) {
    is_needed |= depends_on_reach(args.depths[band]);
  }
  FAR_LDS u32 found[2][kWaves];
  const auto max_over_workgroup = [&](u32 word, int round) {
    word = max_over_wave(word);
    if (lane_index() == 0) found[round][wave_index()] = word;
    workgroup_barrier();
    FAR_UNROLL for (u32 wave = 0; wave < kWaves; wave++) word = larger(word, found[round][wave]);
    return word;
  };
  if (max_over_workgroup(is_needed, 0) == 0) return;

  const u32 part = problem.first_block + block_index();
  const bool of_keys = part >= FAR_REACH_PARTS;
  const far_kernel_tensor tensor = of_keys ? problem.k : problem.q;
  const u32 tokens = of_keys ? problem.key_length : problem.query_length;
  const u32 heads = problem.key_heads * (of_keys ? 1 : problem.group), rows = problem.batch * tokens * heads;
  constexpr u32 kPassRows = FAR_ROW_KERNEL_THREADS / kRowLanes;
  u32 longest = 0;
  for (u32 first = part % FAR_REACH_PARTS * kPassRows; first < rows; first += FAR_REACH_PARTS * kPassRows) {
    const u32 index = smaller(first + thread_index() / kRowLanes, rows - 1), token = index / heads;
    const char *row =
        Row{static_cast<int>(token / tokens), static_cast<int>(token % tokens), static_cast<int>(index % heads)}.in(
            tensor);
    float square = 0.0f;
    for (int chunk = static_cast<int>(thread_index() % kRowLanes); chunk < problem.head_size / kElements;
         chunk += kRowLanes) {
      const auto words = load_as<Chunk>(row + chunk * kChunkBytes);
      FAR_UNROLL for (int i = 0; i < kElements; i++) {
        square += chunk_element<kDtype>(words, i) * chunk_element<kDtype>(words, i);
      }
    }
    longest = larger(longest, bits_as<u32>(sum_over_lanes<1, kRowLanes>(square)));
  }
  longest = max_over_workgroup(longest, 1);
  if (thread_index() == 0) args.reaches[part] = longest;
}

// Whether a band's faint cells have no weight. For a whole wave.
FAR_DEVICE bool hides_faint_cells(const far_survey_kernel_args &args, float depth) {
  if (!any_lane(depends_on_reach(depth))) return depth > 0.0f;
  const far_forward_kernel_args &problem = args.problem;
  const float scale = problem.score_scale * (problem.softcap != 0.0f ? problem.softcap : 1.0f);
  float squared_reach = 1.0f;
  for (int side = 0; side < 2; side++) {
    u32 longest = 0;
    for (u32 part = lane_index(); part < FAR_REACH_PARTS; part += FAR_WAVE_SIZE) {
      longest = larger(longest, args.reaches[side * FAR_REACH_PARTS + part]);
    }
    // The floor stands for what underflow took from a square.
    squared_reach *= (bits_as<float>(max_over_wave(longest)) + 0x1p-100f) * __builtin_fabsf(scale);
  }
  const float room = (depth - 2 * kAnchorDepth) / 4;
  return depends_on_reach(depth) ? room * room > squared_reach : depth > 0.0f;
}

}  // namespace far
