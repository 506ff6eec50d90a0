// What every Radeon with 8-bit kernels does to bytes.
#pragma once

#include "arch/amdgcn.h"

namespace far {

// Bytes 0 to 3 are those of `first`, and 4 to 7 those of `second`.
template <u32 kA, u32 kB, u32 kC, u32 kD>
FAR_DEVICE u32 pick_bytes(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, kA | kB << 8 | kC << 16 | kD << 24);
}

FAR_DEVICE u32 add_bytes(u32 word, u32 sum) { return __builtin_amdgcn_sad_u8(word, 0, sum); }

}  // namespace far
