// attn_mask and the block mask, in a kernel with no other option. Its tile leaves no registers for the rows' addresses,
// so those wait in LDS.
#pragma once

#include "matrix/wave_scores.h"

namespace far {

// Each lane loads its own biases, which lie side by side.
template <class S>
class LoadedRowMask {
  static_assert(S::kThreads >= S::kRows);

 public:
  static constexpr int kBytes = S::kRows * sizeof(i64);

  FAR_DEVICE LoadedRowMask(const far_forward_kernel_args &args, const Work<S> &work, char *memory)
      : args_(args), memory_(memory), score_scale_(args.score_scale) {
    const i64 offset = work.row(thread_index()).offset_in(args.mask);
    if (thread_index() < S::kRows) store_as(memory + thread_index() * sizeof(i64), offset);
  }

  FAR_DEVICE static void fetch(KeyBlock) {}
  FAR_DEVICE static void commit(KeyBlock) {}

  // Scales raw scores, and applies the masks.
  FAR_DEVICE void apply(WaveScores<S> &wave, KeyBlock block) const {
    wave.scale(score_scale_);
    if (!block.is_masked()) return;
    FAR_OPTIONAL_BRANCH();
    wave.add_mask(block.key, [&](int q, int r) { return mask_row(q, r); });
    wave.hide_blocks(block);
    finish_product(wave.scores);
  }

 protected:
  FAR_DEVICE const char *mask_row(int q, int r) const {
    return args_.mask.data + load_as<i64>(memory_ + WaveScores<S>::row_index(q, r) * sizeof(i64));
  }

  const far_forward_kernel_args &args_;
  char *const memory_;
  Held<float> score_scale_;
};

// For a unit whose lanes' columns are too scattered for that: a step's part travels through LDS with K, by asynchronous
// copies. It takes only dense rows of 1 or 2 bytes to the element. They come in whole aligned chunks, so a row may
// start anywhere in its first.
template <class S, class M = Matrix>
class StagedRowMask : LoadedRowMask<S> {
  using Base = LoadedRowMask<S>;
  using Base::args_, Base::mask_row;
  using Wave = WaveScores<S>;
  using Tile = M::template RowTile<kHalfBytes, S::kRows, S::kKeys, S::kThreads>;
  static constexpr int kRowLanes = FAR_WAVE_SIZE * M::kLaneRows / FAR_BLOCK, kPassBytes = kRowLanes * kChunkBytes;

 public:
  static constexpr int kBytes = Base::kBytes + Tile::kBytes;
  using Base::commit;  // K's waits for all copies.

  FAR_DEVICE StagedRowMask(const far_forward_kernel_args &args, const Work<S> &work, char *memory)
      : Base(args, work, memory) {
    workgroup_barrier();
  }

  FAR_DEVICE void fetch(KeyBlock block) const {
    if (!block.is_masked() || !args_.mask.data) return;
    const bool is_whole = block.key + S::kKeys + kChunkBytes <= args_.key_length;
    if (args_.mask.kind == FAR_BOOL_MASK) {
      is_whole ? copy<BoolMask, true>(block.key) : copy<BoolMask, false>(block.key);
    } else {
      is_whole ? copy<HalfMask, true>(block.key) : copy<HalfMask, false>(block.key);
    }
  }

  FAR_DEVICE void apply(Wave &wave, KeyBlock block) const {
    if (!block.is_masked() || !args_.mask.data) {
      wave.scale(args_.score_scale);
    } else if (args_.mask.kind == FAR_BOOL_MASK) {
      add_elements<BoolMask>(wave);
    } else if (args_.mask.has_aligned_rows) {
      add_blocks(wave);
    } else {
      add_elements<HalfMask>(wave);
    }
    wave.hide_blocks(block);
  }

 private:
  // Unless kIsWhole, a chunk may pass the end of its row. What the rest of it holds is masked as an edge.
  template <class Element, bool kIsWhole>
  FAR_DEVICE void copy(int key) const {
    constexpr int kWidth = sizeof(Element), kStepBytes = S::kKeys * kWidth;
    const int own = static_cast<int>(lane_index() % kRowLanes * kChunkBytes);
    typename Wave::template PerRow<const char *> rows;
    Wave::for_each_row([&](int q, int r) { rows[q][r] = mask_row(q, r); });
    const auto copy_pass = [&](int further) {
      Wave::for_each_row([&](int q, int r) {
        const int offset = own + further - misalignment(rows[q][r]);
        const int left = kIsWhole ? kChunkBytes : (args_.key_length - key) * kWidth - offset;
        char *const destination = staged_row(q, r) + own + further;
        const char *const source = rows[q][r] + (key * kWidth + offset);
        if (left >= kChunkBytes) {
          M::ChunkCopy::start(destination, source, true);
        } else if constexpr (!kIsWhole) {
          FAR_KEEP_LOOP for (int byte = 0; byte < left; byte++) destination[byte] = source[byte];
        }
      });
    };
    FAR_UNROLL for (int pass = 0; pass < kStepBytes / kPassBytes; pass++) copy_pass(pass * kPassBytes);
    if (own < kStepBytes % kPassBytes + (args_.mask.has_aligned_rows ? 0 : kChunkBytes)) {
      copy_pass(kStepBytes / kPassBytes * kPassBytes);
    }
  }

  template <class Element>
  FAR_DEVICE void add_elements(Wave &wave) const {
    typename Wave::template PerRow<const char *> rows;
    Wave::for_each_row([&](int q, int r) {
      rows[q][r] = staged_row(q, r) + misalignment(mask_row(q, r)) + M::first_column() * sizeof(Element);
    });
    wave.for_each_score([&](float score, int q, int r, int column) {
      const u32 bits = load_as<Element>(rows[q][r] + column * sizeof(Element));
      const float bias = mask_bias<S::kDtype, Element>(bits);
      return kIsSame<Element, BoolMask> ? __builtin_fmaf(score, args_.score_scale, bias)
                                        : scaled_score(score, args_.score_scale) + bias;
    });
  }

  // An operand of rows is laid out like a block of scores.
  FAR_DEVICE void add_blocks(Wave &wave) const {
    FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
      FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
        const auto pairs = Tile::query_operand(tile() + Tile::offset(S::first_row(), 0), q, k);
        FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
          const float bias = chunk_element<S::kDtype>(pairs, e);
          wave.scores[q][k][e] = scaled_score(wave.scores[q][k][e], args_.score_scale) + bias;
        }
      }
    }
  }

  // The same in every step, since those start at multiples of a chunk.
  FAR_DEVICE static int misalignment(const char *row) {
    return static_cast<int>(reinterpret_cast<u64>(row) % kChunkBytes);
  }

  FAR_DEVICE char *tile() const { return Base::memory_ + Base::kBytes; }
  FAR_DEVICE char *staged_row(int q, int r) const { return tile() + Tile::offset(Wave::row_index(q, r), 0); }
};

template <class S>
using RowMask = Either<Matrix::kFetchesIntoRegisters, LoadedRowMask<S>, StagedRowMask<S>>::Type;

}  // namespace far
