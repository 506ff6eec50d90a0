// NVIDIA's matrix unit through mma.sync, the plain way round: S = Q K' and O = P V.
// Four neighbouring lanes share queries n and n + 8, and each holds two columns in every eight.
#pragma once

#include "arch/cuda.h"

namespace far {

struct Matrix {
  using Block = Vector<float, kLaneElements>;
  using Operand = Vector<u32, 4>;

  static constexpr int kIssueWidth = 1;
  static constexpr int kLaneRows = 2;
  FAR_DEVICE static constexpr int lane_row(int element) { return element / 2 % 2; }
  FAR_DEVICE static constexpr int column(int element) { return element / 4 * 8 + element % 2; }
  FAR_DEVICE static int first_column() { return static_cast<int>(lane_index() % 4 * 2); }
  FAR_DEVICE static int query(int r) { return static_cast<int>(lane_index() / 4) + 8 * r; }

  FAR_DEVICE static float row_max(float value) {
    value = fast_max(value, from_lane_xor(value, 1));
    return fast_max(value, from_lane_xor(value, 2));
  }
  FAR_DEVICE static float row_sum(float value) {
    value += from_lane_xor(value, 1);
    return value + from_lane_xor(value, 2);
  }

  // ptxas schedules the reads well by itself.
  FAR_DEVICE static void keep_order() {}

  template <Dtype kDtype>
  FAR_DEVICE static Block multiply_add(const Operand &rows, const Operand &columns, Block sum) {
    mma_16x8x16<kDtype>(&sum[0], rows, columns[0], columns[1]);
    mma_16x8x16<kDtype>(&sum[4], rows, columns[2], columns[3]);
    return sum;
  }

  template <Dtype kDtype>
  FAR_DEVICE static Operand weight_operand(const Block &weights) {
    Operand packed;
    FAR_UNROLL for (int i = 0; i < 4; i++) packed[i] = pack_weights<kDtype>(weights[2 * i], weights[2 * i + 1]);
    return packed;
  }

  // Pairs of lanes trade words, to write 8 bytes each.
  template <class PackPair>
  FAR_DEVICE static void store_row(char *destination, const Block &block, int r, int columns, PackPair pack_pair) {
    const u32 left = pack_pair(block[2 * r], block[2 * r + 1]);
    const u32 right = pack_pair(block[2 * r + 4], block[2 * r + 5]);
    const bool odd = lane_index() % 2 != 0;
    const u32 traded = __shfl_xor_sync(kWholeWave, odd ? left : right, 1);
    const int column = static_cast<int>(lane_index() % 2 * 8 + lane_index() / 2 % 2 * 4);
    if (column < columns) {
      store_as(destination + column * kHalfBytes, Vector<u32, 2>{odd ? traded : left, odd ? right : traded});
    }
  }
};

// ---- Staging: `fetch` starts asynchronous copies into shared memory, and `commit` waits for all of them ----

constexpr bool kFetchesIntoRegisters = false;

struct ChunkCopy {
  FAR_DEVICE static void start(char *destination, const char *source, bool present) {
    start_copy(destination, source, present);
  }
  FAR_DEVICE static void finish(char *, bool) { wait_for_copies(); }
  FAR_DEVICE static void forget() {}
};

// Rows of 16-bit elements, each padded by a chunk against bank conflicts.
template <int kRows, int kColumns, int kThreads>
struct RowTile {
  static constexpr int kBytes = FAR_NVIDIA_ROWS(kRows, kColumns);
  FAR_DEVICE static constexpr u32 offset(u32 row, u32 column) {
    return FAR_NVIDIA_ROWS(row, kColumns) + column * kHalfBytes;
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

  FAR_DEVICE static Matrix::Operand key_operand(const char *memory, int k, int c) {
    const u32 lane = lane_index();
    return load_matrices<false>(memory + offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kChunk) + block_offset(k, c));
  }
  FAR_DEVICE static Matrix::Operand query_operand(const char *memory, int q, int c) {
    return load_matrices<false>(memory + lane_offset() + block_offset(q, c));
  }

 protected:
  FAR_DEVICE static u32 lane_offset() { return offset(lane_index() % 16, lane_index() / 16 * kChunk); }
  FAR_DEVICE static constexpr u32 block_offset(int row_block, int column_block) {
    return offset(row_block * FAR_BLOCK, column_block * FAR_BLOCK);
  }
};

// V is stored as it is, and transposed by the read.
template <int kKeys, int kChannels, int kThreads>
struct ValueTile : RowTile<kKeys, kChannels, kThreads> {
  FAR_DEVICE static constexpr u32 channel_offset(u32 channel) { return channel * kHalfBytes; }
  FAR_DEVICE static Matrix::Operand operand(const char *memory, int k, int c) {
    return load_matrices<true>(memory + ValueTile::lane_offset() + ValueTile::block_offset(k, c));
  }
};

// Rows that serve one product as K does, and another as V does. One copy serves both, so it cannot be refilled until
// the step ends, and needs a second buffer.
template <int kRows, int kChannels, int kThreads>
struct TwoWayTile : ValueTile<kRows, kChannels, kThreads> {
  static constexpr int kBuffers = 2;
  static constexpr int kRowBytes = TwoWayTile::kBytes;
  FAR_DEVICE static void commit_rows(char *) { wait_for_copies(); }
  FAR_DEVICE static void commit_columns(char *) {}
};

// A wave's blocks of Q, in rows of shared memory that no other wave touches.
template <class S>
class WaveQueries {
  using Tile = RowTile<S::kRows, S::kHeadSize, S::kThreads>;

 public:
  static constexpr int kBytes = Tile::kBytes;

  FAR_DEVICE static void fetch(char *memory, int q, int r, const char *row, int head_size) {
    FAR_UNROLL for (int first = 0; first < S::kHeadSize; first += 4 * kChunk) {
      const int channel = first + static_cast<int>(lane_index() % 4) * kChunk;
      if (channel >= S::kHeadSize) continue;
      start_copy(memory + Tile::offset(S::first_row() + q * FAR_BLOCK + Matrix::query(r), channel),
                 row + channel * kHalfBytes, channel < head_size);
    }
  }

  FAR_DEVICE void finish(char *memory) {
    if constexpr (S::kResidentQueries) {  // Otherwise the first commit of K waits for Q too.
      wait_for_copies();
      __syncwarp();
      FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
        FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) operands_[q][c] = read(memory, q, c);
      }
    }
  }

  FAR_DEVICE Matrix::Operand operand(const char *memory, int q, int c) const {
    return S::kResidentQueries ? operands_[q][c] : read(memory, q, c);
  }

 private:
  FAR_DEVICE static Matrix::Operand read(const char *memory, int q, int c) {
    return Tile::query_operand(memory + Tile::offset(S::first_row(), 0), q, c);
  }

  Matrix::Operand operands_[S::kQueryBlocks][S::kChannelBlocks];
};

}  // namespace far
