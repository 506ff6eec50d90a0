// NVIDIA's 8-bit mma.sync. Lane 4n + t holds chunk t of an operand's rows n and n + 8, and gives each instruction half.
#pragma once

#include "int8/matrix_unit.h"
#include "tiles/int8.h"

namespace far {

// Bytes 0 to 3 are those of `first`, and 4 to 7 those of `second`.
template <u32 kA, u32 kB, u32 kC, u32 kD>
FAR_DEVICE u32 pick_bytes(u32 first, u32 second) {
  return __byte_perm(first, second, kA | kB << 4 | kC << 8 | kD << 12);
}

FAR_DEVICE u32 add_bytes(u32 word, u32 sum) { return __dp4a(word, 0x01010101u, sum); }

struct Int8Instruction {
  using Sums = Vector<int, kLaneElements>;
  struct Operand {
    Chunk chunks[2];  // Of K or V, one for each row. Of Q or the weights, one for each instruction.
  };

  static constexpr int kSlices = 1;

  FAR_DEVICE static u32 own_chunk() { return lane_index(); }
  FAR_DEVICE static int part() { return static_cast<int>(lane_index() % 4); }

  FAR_DEVICE static constexpr u32 slot(u32 part, u32 element, u32 chunk) {
    return (element / 2 * 8 + 2 * part + element % 2) * kSquareChunks + chunk;
  }
  FAR_DEVICE static Operand read(const char *own) {
    return {{load_as<Chunk>(own), load_as<Chunk>(own + FAR_WAVE_SIZE * kChunkBytes)}};
  }
  FAR_DEVICE static void join(Operand *slices, const u32 (*own)[4]) {
    FAR_UNROLL for (int i = 0; i < 8; i++) slices->chunks[i / 4][i % 4] = own[i % 2][i / 2];
  }

  template <bool kSigned>
  FAR_DEVICE static Sums multiply_add(const Operand &rows, const Operand &columns, Sums sums) {
#define FAR_MMA(type)                                                                                \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type                                         \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+r"(sums[4 * n]), "+r"(sums[4 * n + 1]), "+r"(sums[4 * n + 2]), "+r"(sums[4 * n + 3])       \
      : "r"(rows.chunks[word / 2][0]), "r"(rows.chunks[word / 2][1]), "r"(rows.chunks[word / 2][2]), \
        "r"(rows.chunks[word / 2][3]), "r"(columns.chunks[n][word]), "r"(columns.chunks[n][word + 1]))
    FAR_UNROLL for (int word = 0; word < 4; word += 2) {
      FAR_UNROLL for (int n = 0; n < 2; n++) {
        if constexpr (kSigned) {
          FAR_MMA("s8");
        } else {
          FAR_MMA("u8");
        }
      }
    }
#undef FAR_MMA
    return sums;
  }
};

template <int kHeadSize>
using Int8Unit =
    MatrixInt8Unit<Int8Instruction, kHeadSize, FAR_NVIDIA_INT8_WAVES, FAR_NVIDIA_INT8_QUERY_BYTES(kHeadSize) == 0>;

}  // namespace far
