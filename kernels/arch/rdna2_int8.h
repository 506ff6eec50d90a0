// RDNA2's dot products of four bytes, as register tiles. Sixteen lanes share eight rows, and divide each square's rows.
// Q stays in LDS, and the weights pass through it. Like a square, each is stored as planes of one chunk of every row.
#pragma once

#include "arch/amd_bytes.h"
#include "arch/amd_staging.h"
#include "int8/unit.h"
#include "tiles/int8.h"

namespace far {

template <int kHeadSize>
class Int8Unit {
  static constexpr int kRowLanes = 16, kSquares = kHeadSize / kSquareSide;
  static constexpr int kPlaneBytes = (FAR_INT8_ROWS + 2) * kChunkBytes;  // So that a wave's weights meet all banks.
  static constexpr int kQueryBytes = kSquares * kSquareChunks * kPlaneBytes;

  struct Unpadded {
    static constexpr u32 kRowPadding = 0;
  };

 public:
  static constexpr int kThreads = FAR_RDNA_INT8_WAVES * FAR_WAVE_SIZE;
  static constexpr int kBytes = kQueryBytes + kSquareChunks * kPlaneBytes;
  static constexpr int kLaneRows = FAR_INT8_ROWS * kRowLanes / kThreads, kLaneColumns = kSquareSide / kRowLanes;
  static constexpr int kIssueWidth = 1;
  static constexpr bool kFetchesIntoRegisters = true;
  using Sums = u32[kLaneRows][kLaneColumns];
  using ChunkCopy = amd::ChunkCopy<Unpadded>;

  FAR_DEVICE static int row_index(int r) {
    return r * kThreads / kRowLanes + static_cast<int>(thread_index() / kRowLanes);
  }
  FAR_DEVICE static int first_column() { return static_cast<int>(part() * kLaneColumns); }
  FAR_DEVICE static constexpr u32 slot(u32 row, u32 chunk) {
    return chunk * kSquareSide + row % kLaneColumns * kRowLanes + row / kLaneColumns;
  }

  FAR_DEVICE static float row_max(float value) {
    FAR_UNROLL for (u32 lanes = 1; lanes < kRowLanes; lanes *= 2) value = fast_max(value, from_lane_xor(value, lanes));
    return value;
  }
  FAR_DEVICE static float row_sum(float value) { return sum_over_lanes<1, kRowLanes>(value); }

  template <class QueryRow>
  FAR_DEVICE static void load_queries(char *memory, QueryRow query_row) {
    const u32 row = thread_index() % FAR_INT8_ROWS, first = thread_index() / FAR_INT8_ROWS;
    FAR_UNROLL for (int further = 0; further < kSquares * kSquareChunks; further += kThreads / FAR_INT8_ROWS) {
      store_as(memory + (first + further) * kPlaneBytes + row * kChunkBytes,
               load_as<Chunk>(query_row(row) + (first + further) * kChunkBytes));
    }
  }

  FAR_DEVICE static void score(char *memory, const char *keys, Sums &scores) {
    FAR_UNROLL for (int i = 0; i < kLaneRows * kLaneColumns; i++) {
      scores[i / kLaneColumns][i % kLaneColumns] = bits_as<u32>(+kScoreOrigin);
    }
    multiply<kSquares * kSquareChunks>(scores, memory, keys, [](u32 a, u32 b, u32 sum) {
      return __builtin_amdgcn_sdot4(static_cast<int>(a), static_cast<int>(b), static_cast<int>(sum), false);
    });
  }

  template <class Add>
  FAR_DEVICE static void weigh(char *memory, const char *values, const u32 (&weights)[kLaneRows][1], Add add) {
    char *const planes = memory + kQueryBytes;
    FAR_UNROLL for (int r = 0; r < kLaneRows; r++) {
      store_as(planes + part() / 4 * kPlaneBytes + row_index(r) * kChunkBytes + part() % 4 * kWordBytes, weights[r][0]);
    }
    workgroup_barrier();
    FAR_UNROLL for (int square = 0; square < kSquares; square++) {  // Both at once would take too many registers.
      Sums sums = {};
      multiply<kSquareChunks>(sums, planes, values + square * kSquareBytes,
                              [](u32 a, u32 b, u32 sum) { return __builtin_amdgcn_udot4(a, b, sum, false); });
      FAR_UNROLL for (int r = 0; r < kLaneRows; r++) {
        FAR_UNROLL for (int c = 0; c < kLaneColumns; c++) add(r, square, c, sums[r][c]);
      }
    }
  }

 private:
  FAR_DEVICE static u32 part() { return thread_index() % kRowLanes; }

  // A plane's rows stay in registers while its columns pass by.
  template <int kPlanes, class Dot>
  FAR_DEVICE static void multiply(Sums &sums, const char *planes, const char *squares, Dot dot) {
    const char *own_rows = planes + row_index(0) * kChunkBytes, *own_columns = squares + part() * kChunkBytes;
    const auto multiply_plane = [&] {
      Chunk rows[kLaneRows], columns[kLaneColumns];
      const auto read_column = [&](int c) {
        if (c < kLaneColumns) columns[c] = load_as<Chunk>(own_columns + slot(c, 0) * kChunkBytes);
      };
      read_column(0);
      FAR_UNROLL for (int r = 0; r < kLaneRows; r++) {
        rows[r] = load_as<Chunk>(own_rows + r * kThreads / kRowLanes * kChunkBytes);
      }
      FAR_UNROLL for (int c = 0; c < kLaneColumns; c++) {
        read_column(c + 1);
        keep_order();
        FAR_UNROLL for (int i = 0; i < 4 * kLaneRows; i++) {
          const int r = i % kLaneRows, word = i / kLaneRows;
          sums[r][c] = dot(rows[r][word], columns[c][word], sums[r][c]);
        }
        FAR_UNROLL for (int r = 0; r < kLaneRows; r++) { FAR_OPAQUE("v", sums[r][c]); }  // Or LLVM sinks them.
        keep_order();
      }
      own_rows += kPlaneBytes;
      own_columns += kSquareSide * kChunkBytes;
    };
    multiply_plane();  // Here the sums are constants, and need no moves.
    FAR_KEEP_LOOP for (int plane = 1; plane < kPlanes; plane++) {
      FAR_LOOP_TRIPS(kPlanes - 1);
      multiply_plane();
    }
  }
};

}  // namespace far
