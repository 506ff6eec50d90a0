// Bytes, between words. FAR_INT8_HEADER has pick_bytes().
#pragma once

#include "common/basics.h"

namespace far {

// Of four words, into one.
FAR_DEVICE u32 low_bytes(const Chunk &words) {
  return pick_bytes<0, 1, 4, 5>(pick_bytes<0, 4, 0, 4>(words[0], words[1]), pick_bytes<0, 4, 0, 4>(words[2], words[3]));
}

// Word i gets byte i of each word.
FAR_DEVICE Chunk transposed_bytes(const Chunk &words) {
  const u32 lows[] = {pick_bytes<0, 4, 1, 5>(words[0], words[1]), pick_bytes<0, 4, 1, 5>(words[2], words[3])};
  const u32 highs[] = {pick_bytes<2, 6, 3, 7>(words[0], words[1]), pick_bytes<2, 6, 3, 7>(words[2], words[3])};
  return Chunk{pick_bytes<0, 1, 4, 5>(lows[0], lows[1]), pick_bytes<2, 3, 6, 7>(lows[0], lows[1]),
               pick_bytes<0, 1, 4, 5>(highs[0], highs[1]), pick_bytes<2, 3, 6, 7>(highs[0], highs[1])};
}

}  // namespace far
