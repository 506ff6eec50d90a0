// AMD's packed fp16 dot product: two products and an fp32 sum in one instruction. There is none for bf16.
#pragma once

#include "arch/amdgcn.h"
#include "common/vector_words.h"

namespace far {

template <>
struct Words<Dtype::fp16> {
  static constexpr int kElements = 2;

  FAR_DEVICE static u32 along_channels(const Chunk &chunk, int index) { return chunk[index]; }

  FAR_DEVICE static u32 along_keys(const Chunk *chunks, int channel) {
    const u32 first = chunks[0][channel / 2], second = chunks[1][channel / 2];
    return channel % 2 == 0 ? low_halves(first, second) : high_halves(first, second);
  }

  FAR_DEVICE static u32 weight_pair(float first, float second) { return pack_weights<Dtype::fp16>(first, second); }

  FAR_DEVICE static float multiply_add(u32 a, u32 b, float sum) {
    return __builtin_amdgcn_fdot2(bits_as<Vector<Half, 2>>(a), bits_as<Vector<Half, 2>>(b), sum, false);
  }
};

}  // namespace far
