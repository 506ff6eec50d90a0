// Words and votes across the lanes of a wave.
#pragma once

#include "common/elements.h"

namespace far {

FAR_DEVICE u32 word_from_lane_xor(u32 word, u32 lanes) {
  return bits_as<u32>(from_lane_xor(bits_as<float>(word), lanes));
}

template <class Combine>
FAR_DEVICE u32 combine_over_wave(u32 word, Combine combine) {
  FAR_UNROLL for (u32 lanes = 1; lanes < FAR_WAVE_SIZE; lanes *= 2) word =
      combine(word, word_from_lane_xor(word, lanes));
  return word;
}

FAR_DEVICE u32 sum_over_wave(u32 word) {
  return combine_over_wave(word, [](u32 a, u32 b) { return a + b; });
}
FAR_DEVICE u32 max_over_wave(u32 word) {
  return combine_over_wave(word, [](u32 a, u32 b) { return larger(a, b); });
}

// Of a ballot().
FAR_DEVICE int votes_before_lane(u64 votes) { return count_bits(votes & ((u64{1} << lane_index()) - 1)); }

// The votes of the 32 lanes that this one is among.
FAR_DEVICE u32 ballot_word(bool condition) { return static_cast<u32>(ballot(condition) >> lane_index() / 32 * 32); }

}  // namespace far
