// AMD GPUs, in terms of compiler builtins alone. The family's header defines FAR_WAVE_SIZE first.
#pragma once

// The tests build these sources for other machines, and bring their own language extensions and builtins.
#ifndef FAR_MODELLED_AMDGCN
#define FAR_DEVICE __attribute__((device, always_inline, flatten)) inline  // `flatten` reaches the lambdas.
#define FAR_LDS __attribute__((shared))
#define FAR_CONSTANT __attribute__((address_space(4)))
#define FAR_KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads)))

// A kernel's one parameter, where it lies. clang copies the parameter itself to scratch, and LLVM undoes that only
// while it has few uses.
#define FAR_IN_PLACE(parameter) (*(const decltype(parameter) *)__builtin_amdgcn_kernarg_segment_ptr())

namespace far {
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
using Half = _Float16;
}  // namespace far

// Emits nothing, but makes the optimiser compute a variable here and forget how. `kind` is "s" for scalars, else "v".
#define FAR_OPAQUE(kind, variable) asm volatile("" : "+" kind(variable))
// The same for a constant in a scalar register, but free to move and to be shared.
#define FAR_OPAQUE_CONSTANT(variable) asm("" : "+s"(variable))
// Emits nothing, but frees a vector variable's registers up to this point by leaving it with no particular value.
#define FAR_FORGET(variable) asm volatile("" : "=v"(variable))
// Comments in the assembly, for build_tools/hot_loop.py: how often the enclosing loop usually runs, and the start
// of a branch that a step without options or edges skips.
#define FAR_LOOP_TRIPS(count) asm volatile("; loop trips: %c0" ::"n"(count))
#define FAR_OPTIONAL_BRANCH() asm volatile("; optional branch")

#define FAR_ATOMIC_ADD(sum, term) __hip_atomic_fetch_add(sum, term, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP)
#else
#define FAR_CONSTANT
#define FAR_IN_PLACE(parameter) parameter
#define FAR_OPAQUE(kind, variable)
#define FAR_OPAQUE_CONSTANT(variable)
#define FAR_FORGET(variable)
#define FAR_LOOP_TRIPS(count)
#define FAR_OPTIONAL_BRANCH()
#endif

#include "common/basics.h"

namespace far {

using Chunk = Vector<u32, 4>;

// Marks a value that is the same in every lane, so that it lives in a scalar register.
// Without fresh(), LLVM drops the move as redundant, yet computes the value in vector registers.
FAR_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(fresh(value)); }
FAR_DEVICE int uniform_in_wave(int value) { return uniform(value); }

FAR_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
FAR_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
FAR_DEVICE u32 lane_index() { return thread_index() % FAR_WAVE_SIZE; }
FAR_DEVICE int wave_index() { return static_cast<int>(thread_index() / FAR_WAVE_SIZE); }

// Orders LDS only, so global loads stay in flight across it.
FAR_DEVICE void workgroup_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Kernels run strictly one after the other.
FAR_DEVICE void release_next_kernel() {}
FAR_DEVICE void await_previous_kernel() {}
FAR_DEVICE void prefetch(const void *) {}
FAR_DEVICE void outlast_previous_kernel() {}

// No instruction crosses this. Left alone, LLVM sinks each LDS read to its first use and waits for it there.
FAR_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
constexpr bool kKeepsOrder = true;

// Weights may grow by 2^kHeadroom before a row's running maximum follows; their relative precision is the same.
#ifdef FAR_HEADROOM
constexpr int kHeadroom = FAR_HEADROOM;
#else
constexpr int kHeadroom = 0;
#endif

// Whether the matrix unit takes subnormal inputs as zero.
#ifdef __gfx90a__
constexpr bool kFlushesSubnormals = true;
#else
constexpr bool kFlushesSubnormals = false;
#endif

FAR_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FAR_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
FAR_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
FAR_DEVICE float fast_max(float a, float b) { return __builtin_fmaxf(a, b); }

FAR_DEVICE float from_lane_xor(float value, u32 lanes) {
  return bits_as<float>(
      __builtin_amdgcn_ds_bpermute(static_cast<int>((lane_index() ^ lanes) * 4), bits_as<int>(value)));
}

// A bit for each lane.
FAR_DEVICE u64 ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
FAR_DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }

FAR_DEVICE int count_bits(u64 bits) { return __builtin_popcount(bits) + __builtin_popcount(bits >> 32); }
FAR_DEVICE int lowest_bit(u32 bits) { return __builtin_ctz(bits); }

FAR_DEVICE void add_in_lds(u32 *sum, u32 term) { FAR_ATOMIC_ADD(sum, term); }

template <int kBytes>
FAR_DEVICE char *lds_of_size() {
  static_assert(kBytes <= 64 * 1024 && kBytes % kChunkBytes == 0);
  FAR_LDS Chunk chunks[kBytes / kChunkBytes];
  return reinterpret_cast<char *>(chunks);
}

// The workgroup's LDS, which all loops of one size share. It is sized here; only NVIDIA's launches request any.
template <int kBytes, int>
FAR_DEVICE char *lds_memory() {
  return lds_of_size<kBytes>();
}

// Pairs of lanes that read one address gain nothing, and meet bank conflicts where LDS serves four lanes of each
// half-wave together.
constexpr bool kPairsLanes = false;

// A kernel argument that a loop reads in each step. Unless it is copied, LLVM loads it there too, and waits for it.
template <class T>
using Held = const T;

// For memory that no running kernel writes. At a uniform address this is a scalar load, whose wait spares a prefetch in
// flight.
template <class T>
FAR_DEVICE T load_constant(const T *source) {
  return *(const FAR_CONSTANT T *)source;
}

// Global loads need no alignment, and LLVM merges neighbouring ones by itself.
constexpr bool kLoadsNeedAlignment = false;
template <class Element>
FAR_DEVICE u32 load_half_of_pair(const Element *pair, int which) {
  return pair[which];
}

template <Dtype kDtype>
FAR_DEVICE float widen(unsigned short bits) {
  return kDtype == Dtype::fp16 ? static_cast<float>(bits_as<Half>(bits)) : bits_as<float>(static_cast<u32>(bits) << 16);
}

// One word from the low, or the high, 16 bits of two; `first` lands in the low bits.
FAR_DEVICE u32 low_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x05040100); }
FAR_DEVICE u32 high_halves(u32 first, u32 second) { return __builtin_amdgcn_perm(second, first, 0x07060302); }

// Rounds two numbers to nearest even, into one word.
template <Dtype kDtype>
FAR_DEVICE u32 pack(float first, float second) {
  if constexpr (kDtype == Dtype::fp16) {
    return bits_as<u32>(Vector<Half, 2>{static_cast<Half>(first), static_cast<Half>(second)});
  } else {
    const auto round = [](float value) {
      const u32 bits = bits_as<u32>(value);
      return __builtin_isnan(value) ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
    };
    return high_halves(round(first), round(second));
  }
}

// The high half is the number in bf16, with ties rounded up. A NaN whose mantissa starts with eight ones becomes 0.
// AMD's arithmetic makes no such NaN, but passes on one from an fp32 input.
FAR_DEVICE u32 plus_half_of_bf16_ulp(float value) { return bits_as<u32>(value) + 0x8000; }

// Like pack(), in fewer instructions. Only gfx950 converts a pair at once.
// fp16: a multiplication rounds straight into either half of a word, so the halves need not be joined.
template <Dtype kDtype>
FAR_DEVICE u32 pack_weights(float first, float second) {
  if constexpr (kDtype == Dtype::fp16) {
    float one = 1.0f;
#ifndef __gfx950__
    FAR_OPAQUE_CONSTANT(one);
#endif
    return pack<kDtype>(first * one, second * one);
  } else {
    return high_halves(plus_half_of_bf16_ulp(first), plus_half_of_bf16_ulp(second));
  }
}

template <Dtype kDtype>
constexpr bool kPackingLosesNans = kDtype == Dtype::bf16;

// See matrix/rounded_sums.h.
template <Dtype kDtype>
constexpr bool kSumsRoundedWeights = kDtype == Dtype::bf16;

// What pack_weights() makes of one.
FAR_DEVICE float bf16_weight(float weight) { return bits_as<float>(plus_half_of_bf16_ulp(weight) & 0xffff0000); }

}  // namespace far
