// What the 8-bit WMMAs of RDNA3 and RDNA4 share. As in 16 bits, both products are transposed.
#pragma once

#include "arch/amd_bytes.h"
#include "int8/matrix_unit.h"
#include "tiles/int8.h"

namespace far {

struct WmmaInt8 {
  using Sums = Vector<int, kLaneElements>;
  using Operand = Chunk;

  FAR_DEVICE static Operand read(const char *own) { return load_as<Operand>(own); }
  FAR_DEVICE static int part() { return static_cast<int>(lane_index() / FAR_BLOCK); }
};

}  // namespace far
