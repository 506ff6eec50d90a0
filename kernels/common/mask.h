// The user's masks: attn_mask as a bias that is added to the scores, and the block mask.
#pragma once

#include "common/work.h"

namespace far {

// How each kind of mask stores an element.
using BoolMask = unsigned char;
using HalfMask = unsigned short;
using FloatMask = u32;

// `bits` is an element of the mask, zero-extended.
template <Dtype kDtype, class Element>
FAR_DEVICE float mask_bias(u32 bits) {
  if constexpr (sizeof(Element) == sizeof(BoolMask)) {
    return bits != 0 ? 0.0f : -kInfinity;
  } else if constexpr (sizeof(Element) == sizeof(HalfMask) && kDtype != Dtype::fp32) {
    return widen<kDtype>(static_cast<HalfMask>(bits));
  } else {
    return bits_as<float>(bits);
  }
}

// Calls body(Element{}) with the element type of a far_mask_kind, if there is a mask.
template <class Body>
FAR_DEVICE void with_mask_element(int kind, Body body) {
  if (kind == FAR_BOOL_MASK) {
    body(BoolMask{});
  } else if (kind == FAR_HALF_MASK) {
    body(HalfMask{});
  } else if (kind == FAR_FLOAT_MASK) {
    body(FloatMask{});
  }
}

// A key past the end, whose score is masked anyway, reads the last one.
template <class Element>
FAR_DEVICE u32 read_mask(const char *mask_row, i64 key_stride, int keys, int key) {
  return load_as<Element>(mask_row + smaller<u32>(key, keys - 1) * key_stride);
}

template <class Element>
FAR_DEVICE u32 read_mask(const far_forward_kernel_args &args, const char *mask_row, int key) {
  return read_mask<Element>(mask_row, args.mask.key_stride, args.key_length, key);
}

// Whether a block mask lets a row see a key. One past the end, which is masked anyway, counts as the last.
FAR_DEVICE bool block_is_seen(const far_forward_kernel_args &args, Row row, int key) {
  row.token = static_cast<int>(static_cast<u32>(row.token) / FAR_MASK_BLOCK);
  const u32 column = smaller<u32>(key, args.key_length - 1) / FAR_MASK_BLOCK;
  return load_as<BoolMask>(row.in(args.block_mask) + column * args.block_mask.key_stride) != 0;
}

}  // namespace far
