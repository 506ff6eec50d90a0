// The forward pass in which two specialised waves share some rows, for AMD. The scoring wave keeps Q and finds P. The
// summing wave keeps the output and adds P V, a step behind. So a wave has the registers for twice the rows, which
// halves its reads of LDS, or for twice the channels. P goes through LDS, which also spares RDNA3 its exchange of
// half-waves.
#pragma once

#include "matrix/forward_step.h"

namespace far {

template <ForwardLoopShape S, KeyBlockIterator<S> Blocks = KeyBlocks<S>>
class PairLoop {
  using Step = ForwardStep<S, Blocks>;
  using Weights = Matrix::RowTile<kHalfBytes, S::kRows, S::kKeys, S::kThreads>;
  using OperandWords = Vector<float, sizeof(Matrix::Operand) / sizeof(float)>;
  static_assert(S::kResidentQueries && Matrix::kFetchesIntoRegisters && Matrix::kLaneRows == 1);

 public:
  using Args = far_forward_kernel_args;

  FAR_DEVICE PairLoop(const Args &args, const Work<S> &work)
      : step_(args, work, mask_memory()), half_(uniform_in_wave(thread_index() / (S::kThreads / 2))) {}

  // Everything in LDS has two buffers, so a step has one barrier. All waves stage.
  FAR_DEVICE void run() {
    const Blocks blocks(step_.args, step_.work);
    KeyBlock block = blocks.first();
    step_.start(block);
    if (is(kScoring)) hold_queries();
    step_.rows.begin();
    if (blocks.has(block)) {
      step_.fetch_keys(nullptr, block);
      step_.commit_keys(key_memory(0), block);
    }
    workgroup_barrier();

    int buffer = 0;
    bool has_weights = false;
    for (; blocks.has(block); buffer = 1 - buffer, has_weights = true) {
      const KeyBlock next = blocks.after(block);
      step_.keys.forget();
      if (blocks.has(next)) step_.fetch_keys(nullptr, next);
      step_.fetch_values(nullptr, block.key);
      if (is(kScoring)) find_weights(block, buffer);
      if (is(has_weights ? kSumming : kNeither)) add_values(1 - buffer);

      if constexpr (S::kMode == Mode::key_mask) step_.mask.move_to(mask_memory(1 - buffer));
      step_.commit_keys(key_memory(1 - buffer), next);  // After the last step, whatever the registers hold.
      step_.values.commit(value_memory(buffer));
      workgroup_barrier();
      block = next;
    }

    if (is(has_weights ? kSumming : kNeither)) add_values(1 - buffer);
    step_.add_up_lanes();
    if (is(kScoring)) store_rows(key_memory(0), [&](int q) { return step_.rows.states[q][0]; });
    workgroup_barrier();
    if (!is(kSumming)) return;
    step_.rows.for_each_row(
        [&](int q, int r) { step_.rows.states[q][r] = of_row<far_softmax_state>(key_memory(0), q); });
    step_.rows.store();
  }

 private:
  // Each role is a branch of its own, with no `else`: there LLVM would keep a second copy of the output.
  enum Role { kSumming, kScoring, kNeither };
  FAR_DEVICE bool is(Role role) const {
    int half = half_;
    FAR_OPAQUE("s", half);
    return half == role;
  }

  // Q lies in the registers where the other wave has the output.
  FAR_DEVICE void hold_queries() {
    Matrix::WaveQueries<S> queries;
    step_.fetch_queries(queries, nullptr);
    queries.finish(nullptr);
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
      FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
        const auto words = bits_as<OperandWords>(queries.operand(nullptr, q, c));
        FAR_UNROLL for (u32 i = 0; i < sizeof words / sizeof(float); i++) step_.rows.out[q][c][i] = words[i];
      }
    }
    finish_product(step_.rows.out);
  }

  FAR_DEVICE Matrix::Operand held_query(int q, int c) const {
    OperandWords words;
    FAR_UNROLL for (u32 i = 0; i < sizeof words / sizeof(float); i++) words[i] = step_.rows.out[q][c][i];
    return bits_as<Matrix::Operand>(words);
  }

  FAR_DEVICE void find_weights(KeyBlock block, int buffer) {
    float factors[S::kQueryBlocks];
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) factors[q] = 1.0f;
    step_.score(key_memory(buffer), block, [&](int q, int c) { return held_query(q, c); });
    step_.softmax(block.key, [&](int q, int, float factor) { factors[q] = factor; });
    char *const own = wave_weights(buffer) + Weights::offset(Matrix::query(0), 0);
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
      FAR_UNROLL for (int k = 0; k < S::kKeyBlocks; k++) {
        store_as(own + Matrix::first_column() * kHalfBytes + Weights::offset(q * FAR_BLOCK, k * FAR_BLOCK),
                 step_.rows.packed_weights(q, k));
      }
    }
    store_rows(factor_memory(buffer), [&](int q) { return factors[q]; });
  }

  FAR_DEVICE void add_values(int buffer) {
    float factors[S::kQueryBlocks];
    bool shrinks = false;
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
      factors[q] = of_row<float>(factor_memory(buffer), q);
      shrinks |= factors[q] != 1.0f;
    }
    if (any_lane(shrinks)) {
      FAR_OPTIONAL_BRANCH();
      FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) step_.rows.shrink_output(q, 0, factors[q]);
    }
    accumulate<S, typename Step::Values>(step_.rows.out, value_memory(buffer), [&](int q, int k) {
      return Weights::query_operand(wave_weights(buffer), q, k);
    });
    finish_product(step_.rows.out);
  }

  // One value(block of queries) for each row, which all of its lanes agree on.
  template <class Value>
  FAR_DEVICE static void store_rows(char *memory, Value value) {
    if (Matrix::first_column() != 0) return;
    const int first = fresh(WaveScores<S>::row_index(0, 0));
    FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++)
        store_as(memory + (first + q * FAR_BLOCK) * sizeof(value(q)), value(q));
  }
  template <class T>
  FAR_DEVICE static T of_row(const char *memory, int q) {
    return load_as<T>(memory + (fresh(WaveScores<S>::row_index(0, 0)) + q * FAR_BLOCK) * sizeof(T));
  }

  static constexpr int kKeyOffset = Step::Values::kBytes, kWeightOffset = kKeyOffset + Step::Keys::kBytes;
  static constexpr int kFactorOffset = kWeightOffset + Weights::kBytes;
  static constexpr int kMaskOffset = kFactorOffset + S::kRows * sizeof(float);
  static constexpr int kBufferBytes = kMaskOffset + Step::Mask::kBytes;
  static_assert(S::kRows * sizeof(far_softmax_state) <= Step::Keys::kBytes, "the last states take K's place");
  static_assert(S::kMode != Mode::masked && S::kMode != Mode::sparse);

  FAR_DEVICE static char *value_memory(int buffer) { return lds_memory<2 * kBufferBytes, 0>() + buffer * kBufferBytes; }
  FAR_DEVICE static char *key_memory(int buffer) { return value_memory(buffer) + kKeyOffset; }
  FAR_DEVICE static char *wave_weights(int buffer) {
    return value_memory(buffer) + kWeightOffset + Weights::offset(S::first_row(), 0);
  }
  FAR_DEVICE static char *factor_memory(int buffer) { return value_memory(buffer) + kFactorOffset; }
  FAR_DEVICE static char *mask_memory(int buffer = 0) { return value_memory(buffer) + kMaskOffset; }

  Step step_;
  const int half_;  // Of the workgroup; a Role.
};

}  // namespace far
