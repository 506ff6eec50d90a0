// The forward pass on the vector unit.
#pragma once

#include "common/key_blocks.h"
#include "vector/products.h"
#include "vector/rows.h"

namespace far {

template <VectorLoopShape S, KeyBlockIterator<S> Blocks = KeyBlocks<S>>
class VectorLoop {
  using Products = VectorProducts<S>;

 public:
  using Args = far_forward_kernel_args;

  FAR_DEVICE VectorLoop(const Args &args, const Work<S> &work)
      : args_(args),
        work_(work),
        rows_(args, work, reinterpret_cast<RowOptions *>(memory() + Products::kBytes)),
        products_(work, memory()),
        queries_(work, args.q),
        k_(args.k),
        v_(args.v) {}

  FAR_DEVICE void run() {
    const Blocks blocks(args_, work_);
    KeyBlock block = blocks.first();
    if (blocks.has(block)) products_.fetch_score_slab(queries_, keys(block.key));
    rows_.begin();

    while (blocks.has(block)) {
      const int key = block.key;
      products_.score(rows_.scores, queries_, keys(key), [&] { products_.fetch_value_slab(values(key)); });
      mask(block);
      rows_.softmax();
      if constexpr (has_options(S::kMode)) rows_.drop(key);

      block = blocks.after(block);
      const int next = blocks.has(block) ? block.key : key;  // After the last step, the fetch is in vain.
      products_.accumulate(rows_.out, rows_.scores, values(key),
                           [&] { products_.fetch_score_slab(queries_, keys(next)); });
    }
    rows_.store();
  }

 private:
  FAR_DEVICE void mask(KeyBlock block) {
    rows_.scale_and_cap();
    if constexpr (has_options(S::kMode)) {
      rows_.add_biases(block);
      if constexpr (!Blocks::kConsecutive) rows_.hide_blocks(block);
    }
    if constexpr (S::kMode == Mode::sparse) rows_.weigh_summaries(block);
    if (work_.is_edge(block.key)) rows_.mask_edge(block.key);
  }

  FAR_DEVICE StreamedRows keys(int key) const { return {k_, args_.head_size, work_.stored_head(), key}; }
  FAR_DEVICE StreamedRows values(int key) const { return {v_, args_.value_head_size, work_.stored_head(), key}; }

  FAR_DEVICE static char *memory() {
    return lds_memory<Products::kBytes + S::kRows * sizeof(RowOptions),
                      FAR_VECTOR_LDS_BYTES(S::kValueHeadSize, S::kTile)>();
  }

  const Args &args_;
  const Work<S> work_;
  ThreadRows<S> rows_;
  Products products_;
  const Products::StationaryRows queries_;
  Held<far_kernel_tensor> k_, v_;
};

}  // namespace far
