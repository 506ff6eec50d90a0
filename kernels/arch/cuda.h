// NVIDIA GPUs, sm_80 and later, in terms of nvcc's builtins and PTX.
#pragma once

#define FAR_WAVE_SIZE 32
#define FAR_DEVICE __device__ __forceinline__
#define FAR_LDS __shared__
#define FAR_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)

#define FAR_IN_PLACE(parameter) parameter
#define FAR_OPAQUE(kind, variable)
#define FAR_OPAQUE_CONSTANT(variable)
#define FAR_LOOP_TRIPS(count)
#define FAR_OPTIONAL_BRANCH()

#include "common/basics.h"

namespace far {

template <class T, int kCount>
struct alignas(kCount == 3               ? sizeof(T)
               : sizeof(T) * kCount < 16 ? sizeof(T) * kCount
                                         : 16) Vector {
  T elements[kCount];
  FAR_DEVICE T &operator[](int index) { return elements[index]; }
  FAR_DEVICE const T &operator[](int index) const { return elements[index]; }
};

using Chunk = Vector<u32, 4>;

// Of all FAR_OPAQUE's uses, nvcc needs only these: it too holds a rare branch's indices through a whole loop.
FAR_DEVICE int fresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
FAR_DEVICE u32 fresh(u32 value) { return static_cast<u32>(fresh(static_cast<int>(value))); }

constexpr u32 kWholeWave = 0xffffffff;
constexpr bool kIsSm90 = __CUDA_ARCH__ == 900;

// A reduction ends in a uniform register, which leaves the largest tiles the registers to read operands ahead.
FAR_DEVICE int uniform(int value) { return __reduce_max_sync(__activemask(), value); }

// For a value that differs between waves. Through the shuffle, the compiler knows that the lanes agree.
FAR_DEVICE int uniform_in_wave(int value) { return __shfl_sync(kWholeWave, value, 0); }

FAR_DEVICE u32 block_index() { return blockIdx.x; }
FAR_DEVICE u32 thread_index() { return threadIdx.x; }
FAR_DEVICE u32 lane_index() { return threadIdx.x % FAR_WAVE_SIZE; }
FAR_DEVICE int wave_index() { return static_cast<int>(threadIdx.x / FAR_WAVE_SIZE); }
FAR_DEVICE void workgroup_barrier() { __syncthreads(); }

// Programmatic dependent launch: a kernel may start once all workgroups of the one before it have released it, or
// ended.
FAR_DEVICE void release_next_kernel() {
  if constexpr (kIsSm90) asm volatile("griddepcontrol.launch_dependents;");
}
FAR_DEVICE void await_previous_kernel() {
  if constexpr (kIsSm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// One waiting workgroup keeps the kernel from ending, and the last to start holds its place for the shortest time.
FAR_DEVICE void outlast_previous_kernel() {
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}

// For use before a wait. It also makes ptxas work the address out there, which it would put off until after.
FAR_DEVICE void prefetch(const void *address) {
  if constexpr (kIsSm90) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ptxas schedules reads of shared memory well by itself.
FAR_DEVICE void keep_order() {}
constexpr bool kKeepsOrder = false;

// Shared memory serves twice as fast where neighbouring lanes read the same address in pairs.
constexpr bool kPairsLanes = true;

// A kernel argument that a loop reads in each step. Instructions take it straight from constant memory.
template <class T>
using Held = const T &;

FAR_DEVICE int count_bits(u64 bits) { return __popc(static_cast<u32>(bits)); }
FAR_DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
FAR_DEVICE void add_in_lds(u32 *sum, u32 term) { atomicAdd(sum, term); }

FAR_DEVICE u64 ballot(bool condition) { return __ballot_sync(kWholeWave, condition); }
FAR_DEVICE bool any_lane(bool condition) { return __any_sync(kWholeWave, condition); }

// Weights may grow by 2^kHeadroom before a row's running maximum follows; their relative precision is the same.
constexpr int kHeadroom = 3;

constexpr bool kFlushesSubnormals = false;

FAR_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FAR_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FAR_DEVICE float fast_log2(float x) { return __log2f(x); }
FAR_DEVICE float fast_max(float a, float b) { return fmaxf(a, b); }

FAR_DEVICE float from_lane_xor(float value, u32 lanes) { return __shfl_xor_sync(kWholeWave, value, lanes); }

// The workgroup's shared memory, of which the planner requests kRequested bytes.
template <int kBytes, int kRequested>
FAR_DEVICE char *lds_memory() {
  static_assert(kBytes == kRequested, "the planner's formula must match the kernel's layout");
  static_assert(kBytes <= (kIsSm90 ? 227 : 99) * 1024);
  extern __shared__ Chunk chunks[];
  return reinterpret_cast<char *>(chunks);
}

template <class T>
FAR_DEVICE T load_constant(const T *source) {
  return __ldg(source);
}

// Both halves of a pair share one load.
constexpr bool kLoadsNeedAlignment = true;
template <class Element>
FAR_DEVICE u32 load_half_of_pair(const Element *pair, int which) {
  if constexpr (sizeof(Element) == 4) {
    const uint2 both = __ldg(reinterpret_cast<const uint2 *>(pair));
    return which == 0 ? both.x : both.y;
  } else if constexpr (sizeof(Element) == 2) {
    return __ldg(reinterpret_cast<const u32 *>(pair)) >> (16 * which) & 0xffff;
  } else {
    return __ldg(reinterpret_cast<const unsigned short *>(pair)) >> (8 * which) & 0xff;
  }
}

template <Dtype kDtype>
FAR_DEVICE float widen(unsigned short bits) {
  float value = bits_as<float>(static_cast<u32>(bits) << 16);
  if constexpr (kDtype == Dtype::fp16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two numbers to nearest even, into one word; `first` lands in the low bits.
template <Dtype kDtype>
FAR_DEVICE u32 pack(float first, float second) {
  u32 packed;
  if constexpr (kDtype == Dtype::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(second), "f"(first));
  }
  return packed;
}

template <Dtype kDtype>
FAR_DEVICE u32 pack_weights(float first, float second) {
  return pack<kDtype>(first, second);
}

template <Dtype>
constexpr bool kPackingLosesNans = false;

// See matrix/rounded_sums.h.
template <Dtype kDtype>
constexpr bool kSumsRoundedWeights = kDtype != Dtype::fp32;

FAR_DEVICE u32 shared_address(const char *pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Starts a 16-byte copy to shared memory. Unless `present`, it reads nothing and writes zeros.
FAR_DEVICE void start_copy(char *destination, const char *source, bool present) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent;}" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(static_cast<u32>(present)));
}
FAR_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
template <bool kTransposed>
FAR_DEVICE Vector<u32, 4> load_matrices(const char *row) {
  Vector<u32, 4> m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row)));
  }
  return m;
}

// Of an 8 x 8 matrix, of which each lane holds two neighbours.
FAR_DEVICE u32 transposed_quarter(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// For memory that the next kernel reads once.
FAR_DEVICE void store_streaming(char *destination, const Chunk &words) {
  __stcs(reinterpret_cast<uint4 *>(destination), bits_as<uint4>(words));
}
FAR_DEVICE Chunk load_streaming(const char *source) {
  return bits_as<Chunk>(__ldcs(reinterpret_cast<const uint4 *>(source)));
}

// sum[16 x 8] += a[16 x 16] b[16 x 8]
template <Dtype kDtype>
FAR_DEVICE void mma_16x8x16(float *sum, const Vector<u32, 4> &a, u32 b0, u32 b1) {
#define FAR_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kDtype == Dtype::fp16) {
    FAR_MMA("f16");
  } else {
    FAR_MMA("bf16");
  }
#undef FAR_MMA
}

}  // namespace far
