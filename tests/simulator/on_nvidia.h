// Included before a kernel's source to build it with nvcc. A warp stands for a wave, and shuffles for its WMMA.
#pragma once

#include <cuda_fp16.h>

#include "matrix_layout.h"

#define FAR_DEVICE __device__ __forceinline__
#define FAR_LDS __shared__
#define FAR_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)

FAR_DEVICE unsigned sim_block() { return blockIdx.x; }
FAR_DEVICE unsigned sim_thread() { return threadIdx.x; }
FAR_DEVICE unsigned sim_lanes() { return 32; }
FAR_DEVICE void sim_barrier() { __syncthreads(); }

// The lane simulator checks that operands which must agree across lanes do.
FAR_DEVICE unsigned sim_shuffle(unsigned value, unsigned source_lane) {
  return __shfl_sync(0xffffffff, value, source_lane);
}
FAR_DEVICE int sim_first_lane(int value) { return static_cast<int>(sim_shuffle(value, 0)); }
FAR_DEVICE unsigned long long sim_ballot(bool condition) { return __ballot_sync(0xffffffff, condition); }

FAR_DEVICE void sim_add_in_lds(unsigned *sum, unsigned term) { atomicAdd(sum, term); }
#define __builtin_popcount __popc
#define __builtin_ctz(bits) (__ffs(bits) - 1)

FAR_DEVICE unsigned short sim_round_to_fp16(float value) { return __half_as_ushort(__float2half_rn(value)); }
FAR_DEVICE float sim_widen_fp16(unsigned short bits) { return __half2float(__ushort_as_half(bits)); }
FAR_DEVICE float sim_dot2(unsigned a, unsigned b, float sum) {
  return sim_widen_fp16(a) * sim_widen_fp16(b) + sim_widen_fp16(a >> 16) * sim_widen_fp16(b >> 16) + sum;
}

FAR_DEVICE unsigned sim_dot4(bool is_signed, unsigned a, unsigned b, unsigned sum) {
  return is_signed ? __dp4a(static_cast<int>(a), static_cast<int>(b), static_cast<int>(sum)) : __dp4a(a, b, sum);
}

FAR_DEVICE float sim_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FAR_DEVICE float sim_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FAR_DEVICE float sim_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

namespace sim {

constexpr int kResults = 8;

struct Words {
  unsigned words[8];
};
struct Sums {
  float values[kResults];
};

template <bool kBf16>
FAR_DEVICE float widen(unsigned word, int slot) {
  const unsigned bits = slot % 2 ? word >> 16 : word & 0xffff;
  return kBf16 ? __uint_as_float(bits << 16) : sim_widen_fp16(bits);
}

// Out of line, since a kernel's unrolled loops hold a hundred of these; by value, so that they stay in registers.
template <sim_family kFamily, bool kBf16>
__device__ __noinline__ Sums multiply(Words a, Words b) {
  const int lane = sim_thread() % sim_lanes();
  const int copy = kFamily == SIM_RDNA3 ? lane & 16 : 0;  // Each half-wave reads its own, so both must be right.
  Sums product = {};
#pragma unroll
  for (int k = 0; k < SIM_SIDE; k += 2) {  // Elements k and k + 1 share a register.
    const int word = sim_operand_slot(kFamily, k) / 2;
    const unsigned column = sim_shuffle(b.words[word], copy + sim_operand_lane(kFamily, sim_result_column(lane), k));
#pragma unroll
    for (int slot = 0; slot < kResults; slot++) {
      const int i = sim_result_row(kFamily, lane, slot);
      const unsigned row = sim_shuffle(a.words[word], copy + sim_operand_lane(kFamily, i, k));
      product.values[slot] += widen<kBf16>(row, 0) * widen<kBf16>(column, 0);
      product.values[slot] += widen<kBf16>(row, 1) * widen<kBf16>(column, 1);
    }
  }
  return product;
}

template <sim_family kFamily>
FAR_DEVICE Sums multiply(bool bf16, const void *a, const void *b) {
  Words a_words = {}, b_words = {};
  memcpy(&a_words, a, kFamily == SIM_RDNA3 ? 32 : 16);
  memcpy(&b_words, b, kFamily == SIM_RDNA3 ? 32 : 16);
  return bf16 ? multiply<kFamily, true>(a_words, b_words) : multiply<kFamily, false>(a_words, b_words);
}

struct Integers {
  int values[kResults];
};

template <sim_family kFamily>
__device__ __noinline__ Integers multiply_bytes(bool is_signed, Words a, Words b) {
  const int lane = sim_thread() % sim_lanes(), copy = kFamily == SIM_RDNA3 ? lane & 16 : 0;
  Integers product = {};
#pragma unroll
  for (int k = 0; k < SIM_SIDE; k += 4) {
    const int word = sim_byte_slot(kFamily, k) / 4;
    const unsigned column = sim_shuffle(b.words[word], copy + sim_byte_lane(kFamily, sim_result_column(lane), k));
#pragma unroll
    for (int slot = 0; slot < kResults; slot++) {
      const int i = sim_result_row(kFamily, lane, slot);
      const unsigned row = sim_shuffle(a.words[word], copy + sim_byte_lane(kFamily, i, k));
      product.values[slot] = sim_dot4(is_signed, row, column, product.values[slot]);
    }
  }
  return product;
}

}  // namespace sim

FAR_DEVICE void sim_multiply_add_bytes(sim_family family, bool is_signed, const void *a, const void *b, int *sum) {
  sim::Words a_words = {}, b_words = {};
  memcpy(&a_words, a, family == SIM_RDNA3 ? 16 : 8);
  memcpy(&b_words, b, family == SIM_RDNA3 ? 16 : 8);
  const sim::Integers product = family == SIM_RDNA3 ? sim::multiply_bytes<SIM_RDNA3>(is_signed, a_words, b_words)
                                                    : sim::multiply_bytes<SIM_RDNA4>(is_signed, a_words, b_words);
#pragma unroll
  for (int slot = 0; slot < sim::kResults; slot++) sum[slot] += product.values[slot];
}

FAR_DEVICE void sim_multiply_add(sim_family family, bool bf16, const void *a, const void *b, float *sum) {
  const sim::Sums product =
      family == SIM_RDNA3 ? sim::multiply<SIM_RDNA3>(bf16, a, b) : sim::multiply<SIM_RDNA4>(bf16, a, b);
#pragma unroll
  for (int slot = 0; slot < sim::kResults; slot++) sum[slot] += product.values[slot];
}

namespace far {

// CUDA allows a variable 48 KiB, so hip_on_cuda.c gives each launch a whole LDS. The constraint makes this overload win
// over amdgcn.h's. A kernel gets the last bytes, so that memcheck sees an overrun.
template <int kBytes, int>
  requires(kBytes <= 64 * 1024)
FAR_DEVICE char *lds_memory() {
  extern __shared__ __align__(16) char lds[];
  return lds + 64 * 1024 - kBytes;
}

}  // namespace far

#include "amdgcn_model.h"
