// The first kernel of the backward pass: each row's delta = rowsum(dO * O), and what else the loops need beforehand.
#pragma once

#include "common/finish_row.h"
#include "gradients/key_centres.h"

namespace far {

// body(byte) for this lane's chunks of a row of the output.
template <Dtype kDtype, class Body>
FAR_DEVICE void for_each_own_chunk(const far_forward_kernel_args &problem, Body body) {
  const u32 row_bytes = problem.value_head_size * kElementBytes<kDtype>;
  const u32 first = thread_index() % FAR_DELTA_LANES * kChunkBytes;
  _Pragma("unroll 2") for (u32 byte = first; byte < row_bytes; byte += FAR_DELTA_LANES * kChunkBytes) body(byte);
}

template <Dtype kDtype>
FAR_DEVICE float chunk_product(const Chunk &a, const Chunk &b) {
  float sum = 0.0f;
  FAR_UNROLL for (int i = 0; i < kChunkBytes / kElementBytes<kDtype>; i++) {
    sum += chunk_element<kDtype>(a, i) * chunk_element<kDtype>(b, i);
  }
  return sum;
}

// Copies a row of the output's gradient in the unit that takes its largest element to the top of fp16's range.
FAR_DEVICE void copy_in_units(const far_backward_kernel_args &args, Row row, u32 output, bool exists) {
  const auto element = [](const Chunk &chunk, int i) { return chunk_element<Dtype::fp16>(chunk, i); };
  float largest = 0x1p-24f;
  for_each_own_chunk<Dtype::fp16>(args.problem, [&](u32 byte) {
    const Chunk chunk = load_as<Chunk>(row.in(args.dp_operand) + byte);
    FAR_UNROLL for (int i = 0; i < kChunkElements<kHalfBytes>; i++) largest =
        fast_max(largest, __builtin_fabsf(element(chunk, i)));
  });
  FAR_UNROLL for (u32 lanes = 1; lanes < FAR_DELTA_LANES; lanes *= 2) {
    largest = fast_max(largest, from_lane_xor(largest, lanes));
  }
  if (!exists) return;

  const float unit = smaller(fp16_unit(largest), 1.0f), inverse = inverse_of_unit(unit);
  if (thread_index() % FAR_DELTA_LANES == 0) args.gradient_units[output] = unit;
  for_each_own_chunk<Dtype::fp16>(args.problem, [&](u32 byte) {
    const Chunk chunk = load_as<Chunk>(row.in(args.dp_operand) + byte);
    Chunk scaled;
    FAR_UNROLL for (int i = 0; i < kChunkElements<kHalfBytes>; i += 2) {
      scaled[i / 2] = pack<Dtype::fp16>(element(chunk, i) * inverse, element(chunk, i + 1) * inverse);
    }
    store_as(row.in(args.gradients[0]) + byte, scaled);
  });
}

// A sink is a key whose value is 0, so its dS is -P delta. A row that saw nothing else, as one outside every sequence,
// may have anything for the output's gradient.
FAR_DEVICE void store_sink_gradient(const far_backward_kernel_args &args, Row row, u32 output, float product) {
  const far_forward_kernel_args &problem = args.problem;
  const float gap = problem.sinks[row.head] - problem.lse[output];
  const float p = fast_exp2((problem.lse_remainder ? gap - problem.lse_remainder[output] : gap) * kLog2e);
  const float seen = gap == 0.0f && __builtin_isnan(product) ? 0.0f : product;
  args.sink_gradients[output] = p == 0.0f ? 0.0f : p * ((args.lse_gradient ? args.lse_gradient[output] : 0.0f) - seen);
}

template <Dtype kDtype>
FAR_DEVICE void find_row_deltas(const far_backward_kernel_args &args, u32 block) {
  const far_forward_kernel_args &problem = args.problem;
  const u32 outputs = problem.batch * problem.key_heads * problem.group * problem.query_length;
  const u32 wanted = block * (FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES) + thread_index() / FAR_DELTA_LANES;
  const u32 output = smaller(wanted, outputs - 1);
  const Row row = Row::of_output(problem, output);

  // Without a remainder the output is read twice, which keeps a branch from parting the loads.
  const char *out = row.in(problem.out), *remainder = problem.out_remainder ? remainder_row(problem, output) : out;
  float sum = 0.0f, remainder_sum = 0.0f;
  for_each_own_chunk<kDtype>(problem, [&](u32 byte) {
    const Chunk gradient = load_as<Chunk>(row.in(args.dp_operand) + byte);
    sum += chunk_product<kDtype>(load_as<Chunk>(out + byte), gradient);
    if constexpr (kDtype != Dtype::fp32)
      remainder_sum += chunk_product<kDtype>(load_as<Chunk>(remainder + byte), gradient);
  });
  sum = sum_over_lanes<1, FAR_DELTA_LANES>(problem.out_remainder ? sum + remainder_sum : sum);
  if (thread_index() % FAR_DELTA_LANES == 0 && wanted < outputs) {
    const float delta = args.lse_gradient ? sum - args.lse_gradient[output] : sum;
    args.deltas[output] = kPackingLosesNans<kDtype> ? without_payload(delta) : delta;
    if (args.sink_gradients) store_sink_gradient(args, row, output, sum);
  }
  if constexpr (kCountsInUnits<kDtype>) copy_in_units(args, row, output, wanted < outputs);
}

// The first workgroups find the centres, since theirs is the longest wait for memory.
template <Dtype kDtype>
FAR_DEVICE void find_deltas(const far_backward_kernel_args &args) {
  release_next_kernel();
  const far_forward_kernel_args &problem = args.problem;
  const u32 centres = args.key_centres ? problem.sequences.count * problem.key_heads : 0;
  const u32 block = problem.first_block + block_index();
  if (block >= centres) return find_row_deltas<kDtype>(args, block - centres);
  KeyCentre<kDtype, FAR_HEAD_SIZE>(problem, block / problem.key_heads, block % problem.key_heads)
      .find(args.key_centres + static_cast<i64>(block) * problem.head_size);
}

}  // namespace far
