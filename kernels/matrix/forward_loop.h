// The forward pass in which a wave owns some rows, and keeps their outputs in registers.
#pragma once

#include "matrix/forward_step.h"

namespace far {

template <ForwardLoopShape S, KeyBlockIterator<S> Blocks = KeyBlocks<S>>
class ForwardLoop {
  using Step = ForwardStep<S, Blocks>;
  using Queries = Matrix::WaveQueries<S>;

  // An asynchronous copy accepts zero rows, and without a branch its addresses hide among the products.
  static constexpr bool kFetchesLate = !Matrix::kFetchesIntoRegisters && S::kMode == Mode::plain && S::kHeadSize >= 64;
  static constexpr int kSecondBuffer =
      kFetchesLate ? FAR_NVIDIA_SECOND_BUFFER_BYTES(S::kHeadSize, S::kTile) : 0;  // Its offset.

 public:
  using Args = far_forward_kernel_args;
  static constexpr int kBytes =
      Step::Values::kBytes + Step::Keys::kBytes + kSecondBuffer + Queries::kBytes + Step::Mask::kBytes;  // Of LDS.

  FAR_DEVICE ForwardLoop(const Args &args, const Work<S> &work) : step_(args, work, mask_memory()) {}

  // K and V have one buffer each, and each is fetched while the other is in use. The barrier that publishes one also
  // tells the workgroup that the other is free. With a second buffer they are fetched and published together.
  FAR_DEVICE void run() {
    const Blocks blocks(step_.args, step_.work);
    const KeyBlock first = blocks.first();
    step_.fetch_queries(queries_, query_memory());
    step_.start(first);
    if (blocks.has(first)) fetch(0, first);
    step_.rows.begin();
    queries_.finish(query_memory());

    if (Step::kCanSumOperands && wants_rounded_sums<S::kDtype>(step_.args)) {
      steps<Step::kCanSumOperands>(blocks, first);
    } else {
      steps<false>(blocks, first);
    }
    if constexpr (kFetchesLate) step_.keys.commit(nullptr);  // The last step's empty fetch.
    step_.add_up_lanes();
    step_.rows.store();
  }

 private:
  template <bool kSumsOperands>
  FAR_DEVICE void steps(const Blocks &blocks, KeyBlock block) {
    for (int buffer = 0; blocks.has(block); buffer = kSecondBuffer - buffer) {
      const int key = block.key;
      step_.commit_keys(key_memory(), block);
      workgroup_barrier();
      if constexpr (kSecondBuffer == 0) step_.fetch_values(value_memory(), key);
      // It masks before the next fetch, which a wait for the mask's own loads would drain.
      step_.score(key_memory(buffer), block, [&](int q, int c) { return queries_.operand(query_memory(), q, c); });

      if constexpr (kSecondBuffer == 0) {
        step_.values.commit(value_memory());
        workgroup_barrier();
      }
      step_.keys
          .forget();  // The last step fetches none, so to the compiler the old ones would stay live through the loop.
      block = blocks.after(block);
      if (!kFetchesLate && blocks.has(block)) fetch(0, block);
      step_.softmax(key);
      if constexpr (kFetchesLate) fetch(kSecondBuffer - buffer, {smaller(block.key, step_.work.key_end)});

      // Where instructions pair, what is still to be rounded is rounded here, beside the softmax's sums.
      Matrix::Packed words[S::kQueryBlocks][S::kKeyBlocks];
      const auto pack = [&](int q, int k) { return step_.rows.packed_weights(q, k); };
      FAR_UNROLL for (int i = 0; Matrix::kIssueWidth > 1 && i < S::kQueryBlocks * S::kKeyBlocks; i++) {
        words[i % S::kQueryBlocks][i / S::kQueryBlocks] = pack(i % S::kQueryBlocks, i / S::kQueryBlocks);
      }
      accumulate<S, typename Step::Values>(step_.rows.out, value_memory(buffer), [&](int q, int k) {
        const Matrix::Operand weights = Matrix::join(Matrix::kIssueWidth > 1 ? words[q][k] : pack(q, k));
        if constexpr (kSumsOperands) add_rounded_weights<S::kDtype>(step_.rows.states[q], {weights});
        return weights;
      });
    }
  }

  FAR_DEVICE void fetch(int buffer, KeyBlock block) {
    step_.fetch_keys(key_memory(buffer), block);
    if constexpr (kSecondBuffer != 0) step_.fetch_values(value_memory(buffer), block.key);
  }

  // V comes first, where the short offsets of its paired stores reach.
  FAR_DEVICE static char *value_memory(int buffer = 0) {
    return lds_memory<kBytes,
                      FAR_NVIDIA_LDS_BYTES(S::kHeadSize, S::kTile, S::kMode == Mode::masked) + kSecondBuffer>() +
           buffer;
  }
  FAR_DEVICE static char *key_memory(int buffer = 0) { return value_memory(buffer) + Step::Values::kBytes; }
  FAR_DEVICE static char *query_memory() { return key_memory(kSecondBuffer) + Step::Keys::kBytes; }
  FAR_DEVICE static char *mask_memory() { return query_memory() + Queries::kBytes; }

  Step step_;
  Queries queries_;
};

}  // namespace far
