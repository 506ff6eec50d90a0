// How the vector loop holds its operands: as 32-bit words, of which one instruction multiplies two.
#pragma once

#include "common/elements.h"

namespace far {

constexpr int kChunkWords = kChunkBytes / sizeof(u32);

// One fp32 number per word; 16-bit inputs are widened on their way into LDS. An arch header may specialise
// this for a dtype that it has dot products of.
template <Dtype kDtype>
struct Words {
  static constexpr int kElements = 1;  // Per word.

  // Word `index` of a chunk of Q or K: its elements are neighbouring channels.
  FAR_DEVICE static u32 along_channels(const Chunk &chunk, int index) {
    return bits_as<u32>(chunk_element<kDtype>(chunk, index));
  }

  // One channel of the same chunk of kElements rows of V: its elements are neighbouring keys.
  FAR_DEVICE static u32 along_keys(const Chunk *chunks, int channel) { return along_channels(chunks[0], channel); }

  FAR_DEVICE static Vector<float, 2> weight_pair(float first, float second) { return {first, second}; }

  FAR_DEVICE static float multiply_add(u32 a, u32 b, float sum) {
    return __builtin_fmaf(bits_as<float>(a), bits_as<float>(b), sum);
  }
};

}  // namespace far
