// NVIDIA's matrix unit through mma.sync, the plain way round: S = Q K' and O = P V.
// Four neighbouring lanes share queries n and n + 8, and each holds two columns in every eight.
#pragma once

#include "arch/cuda.h"
#include "arch/matrix_unit.h"
#include "arch/nvidia_staging.h"

namespace far {

struct Matrix {
  using Block = Vector<float, kLaneElements>;
  using Operand = nvidia::Operand;
  using Packed = Operand;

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
  FAR_DEVICE static Packed packed_weights(const Block &weights) {
    Packed packed;
    FAR_UNROLL for (int i = 0; i < 4; i++) packed[i] = pack_weights<kDtype>(weights[2 * i], weights[2 * i + 1]);
    return packed;
  }
  FAR_DEVICE static Operand join(const Packed &words) { return words; }
  template <Dtype kDtype>
  FAR_DEVICE static Operand weight_operand(const Block &weights) {
    return packed_weights<kDtype>(weights);
  }

  // Each word is a lane's part of an 8 x 8 quarter. The reader transposes, since the writer's loop is the longer one.
  FAR_DEVICE static void pass(char *block, const Packed &words) {
    store_streaming(block + lane_index() * kChunkBytes, words);
  }
  FAR_DEVICE static Packed fetch_passed(const char *block) {
    return load_streaming(block + lane_index() * kChunkBytes);
  }
  FAR_DEVICE static Packed transposed(const Packed &fetched) {
    Packed words;
    FAR_UNROLL for (int i = 0; i < 4; i++) words[i] = transposed_quarter(fetched[swap_bits<0, 1>(i)]);
    return words;
  }

  // Adds the rows of an operand, by a product with quarters: each of a row's four lanes gets its share.
  template <Dtype kDtype>
  FAR_DEVICE static void add_row_sums(const Operand &rows, float &first, float &second) {
    constexpr u32 kQuarters = kDtype == Dtype::fp16 ? 0x34003400 : 0x3e803e80;
    float sums[4] = {first, 0.0f, second, 0.0f};
    mma_16x8x16<kDtype>(sums, rows, kQuarters, kQuarters);
    first = sums[0];
    second = sums[2];
  }

  // The unit cuts each product off just below the last bit of its sum, so 100,000 keys lose about 0.05% of V's offset.
  // Weights lose as much if their factor has a full mantissa, as the largest number below 1 has.
  template <Dtype kDtype, int kBlocks>
  FAR_DEVICE static void add_weight_sums(const Operand (&weights)[kBlocks], float &first, float &second) {
    constexpr u32 kFactors = kDtype == Dtype::fp16 ? 0x3bff3bff : 0x3f7f3f7f;
    float sums[4] = {first, 0.0f, second, 0.0f};
    FAR_UNROLL for (int k = 0; k < kBlocks; k++) mma_16x8x16<kDtype>(sums, weights[k], kFactors, kFactors);
    first = sums[0];
    second = sums[2];
  }
  template <Dtype kDtype>
  FAR_DEVICE static float weight_sum(float sum) {
    return __builtin_fmaf(sum, kDtype == Dtype::fp16 ? 1.0f / 2047 : 1.0f / 255, sum);
  }

  // Pairs of lanes exchange words, to write 8 bytes each.
  template <class PackPair>
  FAR_DEVICE static void store_row(char *destination, const Block &block, int r, int columns, PackPair pack_pair) {
    const u32 left = pack_pair(block[2 * r], block[2 * r + 1]);
    const u32 right = pack_pair(block[2 * r + 4], block[2 * r + 5]);
    const bool odd = lane_index() % 2 != 0;
    const u32 other = __shfl_xor_sync(kWholeWave, odd ? left : right, 1);
    const int column = static_cast<int>(lane_index() % 2 * 8 + lane_index() / 2 % 2 * 4);
    if (column < columns) {
      store_as(destination + column * kHalfBytes, Vector<u32, 2>{odd ? other : left, odd ? right : other});
    }
  }

  static constexpr bool kFetchesIntoRegisters = false;
  using ChunkCopy = nvidia::ChunkCopy;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using RowTile = nvidia::RowTile<kWidth, kRows, kChannels, kThreads>;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using ValueTile = nvidia::ValueTile<kWidth, kRows, kChannels, kThreads>;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using TwoWayTile = nvidia::TwoWayTile<kWidth, kRows, kChannels, kThreads>;

  // A wave's blocks of Q, in rows of shared memory that no other wave touches.
  template <StationaryShape S>
  class WaveQueries {
    using Tile = RowTile<S::kOperandBytes, S::kRows, S::kHeadSize, S::kThreads>;

   public:
    static constexpr int kBytes = Tile::kBytes;

    FAR_DEVICE static void fetch(char *memory, int q, int r, const char *row, int head_size) {
      FAR_UNROLL for (int first = 0; first < S::kHeadSize; first += 4 * Tile::kChunk) {
        const int channel = first + static_cast<int>(lane_index() % 4) * Tile::kChunk;
        if (channel >= S::kHeadSize) continue;
        start_copy(memory + Tile::offset(S::first_row() + q * FAR_BLOCK + query(r), channel),
                   row + channel * S::kOperandBytes, channel < head_size);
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

    FAR_DEVICE Operand operand(const char *memory, int q, int c) const {
      return S::kResidentQueries ? operands_[q][c] : read(memory, q, c);
    }

   private:
    FAR_DEVICE static Operand read(const char *memory, int q, int c) {
      return Tile::query_operand(memory + Tile::offset(S::first_row(), 0), q, c);
    }

    Operand operands_[S::kQueryBlocks][S::kChannelBlocks];
  };
};

static_assert(MatrixUnit<Matrix>);

}  // namespace far
