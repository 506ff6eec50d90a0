// Single elements of any dtype, as fp32, and what their 16 bits cannot hold.
#pragma once

#include "common/basics.h"

namespace far {

template <Dtype kDtype>
FAR_DEVICE float chunk_element(const Chunk &chunk, int index) {
  if constexpr (kDtype == Dtype::fp32) {
    return bits_as<float>(static_cast<u32>(chunk[index]));
  } else {
    return widen<kDtype>(static_cast<unsigned short>(chunk[index / 2] >> (index % 2 * 16)));
  }
}

template <Dtype kDtype>
FAR_DEVICE float load_element(const char *row, i64 index) {
  if constexpr (kDtype == Dtype::fp32) {
    return load_as<float>(row + index * sizeof(float));
  } else {
    return widen<kDtype>(load_as<unsigned short>(row + index * kHalfBytes));
  }
}

template <Dtype kDtype>
FAR_DEVICE void store_element(char *row, int index, float value) {
  if constexpr (kDtype == Dtype::fp32) {
    store_as(row + index * sizeof(float), value);
  } else {
    store_as(row + index * kHalfBytes, static_cast<unsigned short>(pack<kDtype>(value, 0.0f)));
  }
}

// What pack() takes from two numbers, in the same form. They must be the very numbers that it got: LLVM may round a
// product straight to fp16 in one place, and by way of fp32 in another, unless it is fresh().
template <Dtype kDtype>
FAR_DEVICE Vector<float, 2> remainders(float first, float second) {
  const u32 rounded = pack<kDtype>(first, second);
  return {first - widen<kDtype>(static_cast<unsigned short>(rounded)),
          second - widen<kDtype>(static_cast<unsigned short>(rounded >> 16))};
}

// Makes a NaN one that pack_weights() keeps. The forward pass has no need: a row's sum has its NaNs too.
FAR_DEVICE float without_payload(float value) { return __builtin_isnan(value) ? kNan : value; }

// Where the matrix unit takes subnormals as zero, gradients count in units: powers of two.
template <Dtype kDtype>
constexpr bool kCountsInUnits = kFlushesSubnormals && kDtype == Dtype::fp16;

// The unit that puts `largest` near the top of fp16's range.
FAR_DEVICE float fp16_unit(float largest) {
  constexpr u32 kExponentBits = 0x7f800000;
  return bits_as<float>(bits_as<u32>(largest * 0x1p-14f) & kExponentBits);
}

FAR_DEVICE float inverse_of_unit(float unit) {
  constexpr u32 kTwoTo127 = 0x7f000000;
  return bits_as<float>(kTwoTo127 - bits_as<u32>(unit));
}

// Over the lanes whose numbers differ only in the bits from kFirst to below kEnd.
template <u32 kFirst, u32 kEnd>
FAR_DEVICE float sum_over_lanes(float value) {
  FAR_UNROLL for (u32 lanes = kFirst; lanes < kEnd; lanes *= 2) value += from_lane_xor(value, lanes);
  return value;
}

}  // namespace far
