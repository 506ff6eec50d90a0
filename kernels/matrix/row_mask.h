// attn_mask and the block mask, in a kernel with no other option. Its tile leaves no registers for the rows' addresses,
// so those wait in LDS.
#pragma once

#include "matrix/wave_scores.h"

namespace far {

// With asynchronous copies, a step of a mask with 1 or 2 bytes to the element travels through LDS with K: a lane's own
// columns are too scattered for loads. Each row comes in whole aligned chunks, so it may start anywhere in the first.
template <class S>
class RowMask {
  static constexpr bool kStages = !Matrix::kFetchesIntoRegisters;
  static constexpr int kOffsetBytes = S::kRows * sizeof(i64), kRowBytes = S::kKeys * kHalfBytes + kChunkBytes;
  static_assert(S::kThreads >= S::kRows);
  using Wave = WaveScores<S>;

 public:
  static constexpr int kBytes = kOffsetBytes + (kStages ? S::kRows * kRowBytes : 0);

  FAR_DEVICE RowMask(const far_forward_kernel_args &args, const Work<S> &work, char *memory)
      : args_(args), memory_(memory), score_scale_(args.score_scale) {
    const i64 offset = work.row(thread_index()).offset_in(args.mask);
    if (thread_index() < S::kRows) store_as(memory + thread_index() * sizeof(i64), offset);
    if constexpr (kStages) workgroup_barrier();
  }

  FAR_DEVICE void fetch(KeyBlock block) const {
    if (!is_staged(block)) return;
    constexpr int kRowLanes = FAR_WAVE_SIZE * Matrix::kLaneRows / FAR_BLOCK;
    const int bytes = args_.mask.kind == FAR_BOOL_MASK ? sizeof(BoolMask) : sizeof(HalfMask);
    Wave::for_each_row([&](int q, int r) {
      const char *first = mask_row(q, r) + block.key * bytes;
      const int skipped = misalignment(first), own = static_cast<int>(lane_index() % kRowLanes * kChunkBytes);
      FAR_UNROLL for (int further = 0; further < kRowBytes; further += kRowLanes * kChunkBytes) {
        if (own + further >= skipped + S::kKeys * bytes) continue;
        Matrix::ChunkCopy().start(staged_row(q, r) + own + further, first - skipped + own + further, true);
      }
    });
  }

  FAR_DEVICE static void commit(KeyBlock) {}  // K's waits for all copies.

  // Scales raw scores, and applies the masks.
  FAR_DEVICE void apply(Wave &wave, KeyBlock block) const {
    wave.scale(score_scale_);
    if (!block.is_masked) return;
    FAR_OPTIONAL_BRANCH();
    if (is_staged(block)) {
      args_.mask.kind == FAR_BOOL_MASK ? add_staged<BoolMask>(wave, block.key) : add_staged<HalfMask>(wave, block.key);
    } else {
      wave.add_mask(block.key, [&](int q, int r) { return mask_row(q, r); });
    }
    wave.hide_blocks(block);
    finish_product(wave.scores);
  }

 private:
  // Not at the end of the keys, where the last chunk could pass the end of the mask.
  FAR_DEVICE bool is_staged(KeyBlock block) const {
    const far_kernel_mask &mask = args_.mask;
    const bool is_dense = mask.kind == FAR_BOOL_MASK
                              ? mask.key_stride == sizeof(BoolMask)
                              : mask.kind == FAR_HALF_MASK && mask.key_stride == sizeof(HalfMask);
    return kStages && block.is_masked && is_dense && block.key + S::kKeys + kChunkBytes <= args_.key_length;
  }

  template <class Element>
  FAR_DEVICE void add_staged(Wave &wave, int first_key) const {
    typename Wave::template PerRow<const char *> rows;
    Wave::for_each_row([&](int q, int r) {
      const int skipped = misalignment(mask_row(q, r) + first_key * sizeof(Element));
      rows[q][r] = staged_row(q, r) + skipped + Matrix::first_column() * sizeof(Element);
    });
    wave.for_each_score([&](float score, int q, int r, int column) {
      return score + mask_bias<S::kDtype, Element>(load_as<Element>(rows[q][r] + column * sizeof(Element)));
    });
  }

  FAR_DEVICE static int misalignment(const char *address) { return reinterpret_cast<u64>(address) % kChunkBytes; }

  FAR_DEVICE const char *mask_row(int q, int r) const {
    return args_.mask.data + load_as<i64>(memory_ + Wave::row_index(q, r) * sizeof(i64));
  }
  FAR_DEVICE char *staged_row(int q, int r) const { return memory_ + kOffsetBytes + Wave::row_index(q, r) * kRowBytes; }

  const far_forward_kernel_args &args_;
  char *const memory_;
  Held<float> score_scale_;
};

}  // namespace far
