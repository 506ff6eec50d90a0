// How tiles reach shared memory on NVIDIA: `fetch` starts asynchronous copies (cp.async), and `commit` waits for all of
// them. kWidth is the bytes of an element.
#pragma once

#include "arch/cuda.h"

namespace far::nvidia {

using Operand = Vector<u32, 4>;

struct ChunkCopy {
  FAR_DEVICE static void start(char *destination, const char *source, bool present) {
    start_copy(destination, source, present);
  }
  FAR_DEVICE static void finish(char *, bool) { wait_for_copies(); }
  FAR_DEVICE static void forget() {}
};

// Rows, each padded by a chunk against bank conflicts.
template <int kWidth, int kRows, int kColumns, int kThreads>
struct RowTile {
  static constexpr int kOperandBytes = kWidth, kChunk = kChunkElements<kWidth>;
  static constexpr int kBytes = FAR_NVIDIA_ROWS_OF(kWidth, kRows, kColumns);
  FAR_DEVICE static constexpr u32 offset(u32 row, u32 column) {
    return FAR_NVIDIA_ROWS_OF(kWidth, row, kColumns) + column * kWidth;
  }

  // kLanes neighbouring threads share a row. What lies past the end becomes zeros: these copies bypass L1, so clamping
  // many of them to one address would queue them all at one slice of L2.
  template <class Source>
  FAR_DEVICE static void fetch(char *memory, const Source &source) {
    constexpr int kRowChunks = kColumns / kChunk;
    constexpr int kLanes = (kRowChunks | 16) & -(kRowChunks | 16);  // The largest power of two that divides both.
    constexpr int kPassRows = kThreads / kLanes;
    const u32 row = thread_index() / kLanes % kPassRows;
    const u32 chunk = thread_index() % kLanes;

    FAR_UNROLL for (int further = 0; further < kRows; further += kPassRows) {
      if (further + kPassRows > kRows && row + further >= kRows) return;
      FAR_UNROLL for (int first = 0; first < kRowChunks; first += kLanes) {
        start_copy(memory + offset(row, chunk * kChunk) + offset(further, first * kChunk),
                   source.address(row, chunk, further) + first * kChunkBytes, source.has(row + further, chunk + first));
      }
    }
  }

  FAR_DEVICE static void commit(char *) { wait_for_copies(); }
  FAR_DEVICE static void forget() {}

  FAR_DEVICE static Operand key_operand(const char *memory, int k, int c) {
    const u32 lane = lane_index();
    return load_matrices<false>(memory + offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kChunk) + block_offset(k, c));
  }
  FAR_DEVICE static Operand query_operand(const char *memory, int q, int c) {
    return load_matrices<false>(memory + lane_offset() + block_offset(q, c));
  }

 protected:
  FAR_DEVICE static u32 lane_offset() { return offset(lane_index() % 16, lane_index() / 16 * kChunk); }
  FAR_DEVICE static constexpr u32 block_offset(int row_block, int column_block) {
    static_assert(kWidth == kHalfBytes, "a block is two chunks wide");
    return offset(row_block * FAR_BLOCK, column_block * FAR_BLOCK);
  }
};

// V is stored as it is, and transposed by the read.
template <int kWidth, int kKeys, int kChannels, int kThreads>
struct ValueTile : RowTile<kWidth, kKeys, kChannels, kThreads> {
  FAR_DEVICE static constexpr u32 channel_offset(u32 channel) { return channel * kWidth; }
  FAR_DEVICE static Operand operand(const char *memory, int k, int c) {
    static_assert(kWidth == kHalfBytes, "ldmatrix transposes 16-bit elements");
    return load_matrices<true>(memory + ValueTile::lane_offset() + ValueTile::block_offset(k, c));
  }
};

// Rows that serve one product as K does, and another as V does. One copy serves both, so it cannot be refilled until
// the step ends, and needs a second buffer.
template <int kWidth, int kRows, int kChannels, int kThreads>
struct TwoWayTile : ValueTile<kWidth, kRows, kChannels, kThreads> {
  static constexpr int kBuffers = 2;
  static constexpr int kRowBytes = TwoWayTile::kBytes;
  FAR_DEVICE static void commit_rows(char *) { wait_for_copies(); }
  FAR_DEVICE static void commit_columns(char *) {}
};

}  // namespace far::nvidia
