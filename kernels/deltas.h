// The first kernel of the backward pass: each row's output times its gradient.
#pragma once

#include "elements.h"
#include "work.h"

namespace far {

template <Dtype kDtype>
FAR_DEVICE void find_deltas(const far_backward_kernel_args &args) {
  release_next_kernel();
  const far_forward_kernel_args &problem = args.problem;
  const u32 outputs = problem.batch * problem.key_heads * problem.group * problem.query_length;
  const u32 block = problem.first_block + block_index();
  const u32 output = block * (FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES) + thread_index() / FAR_DELTA_LANES;
  const Row row = Row::of_output(problem, smaller(output, outputs - 1));
  const u32 lane = thread_index() % FAR_DELTA_LANES;

  float sum = 0.0f;
  const u32 row_bytes = problem.value_head_size * kElementBytes<kDtype>;
  _Pragma("unroll 2") for (u32 byte = lane * kChunkBytes; byte < row_bytes; byte += FAR_DELTA_LANES * kChunkBytes) {
    const Chunk out = load_as<Chunk>(row.in(problem.out) + byte),
                gradient = load_as<Chunk>(row.in(args.partner) + byte);
    FAR_UNROLL for (int i = 0; i < kChunkBytes / kElementBytes<kDtype>; i++) {
      sum += chunk_element<kDtype>(out, i) * chunk_element<kDtype>(gradient, i);
    }
  }
  FAR_UNROLL for (u32 lanes = 1; lanes < FAR_DELTA_LANES; lanes *= 2) sum += from_lane_xor(sum, lanes);
  if (lane == 0 && output < outputs) args.deltas[output] = args.lse_gradient ? sum - args.lse_gradient[output] : sum;
}

}  // namespace far
