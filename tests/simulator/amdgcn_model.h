// What kernels/arch/amdgcn.h expects of a compiler for AMD GPUs. The including back end defines FAR_DEVICE, FAR_LDS,
// FAR_KERNEL and the sim_* primitives first.
#pragma once

namespace far {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T elements[kCount];
  FAR_DEVICE T &operator[](int index) { return elements[index]; }
  FAR_DEVICE const T &operator[](int index) const { return elements[index]; }
};

struct Half {
  Half() = default;
  FAR_DEVICE explicit Half(float value) : bits(sim_round_to_fp16(value)) {}
  FAR_DEVICE explicit operator float() const { return sim_widen_fp16(bits); }
  unsigned short bits;
};

}  // namespace far

namespace sim {

// v_permlanex16_b32: each lane picks from the other half-wave by its own four bits of the selector. The old value and
// the two flags concern inactive lanes only, which the models refuse.
FAR_DEVICE unsigned permlanex16(unsigned, unsigned value, unsigned low, unsigned high, bool, bool) {
  const unsigned lane = sim_thread() % 32;
  const unsigned pick = (lane % 16 < 8 ? low : high) >> (lane % 8 * 4) & 15;
  return sim_shuffle(value, (lane < 16 ? 16 : 0) + pick);
}

// v_perm_b32: selectors 0 to 7 are the bytes of high:low, 8 to 11 spread the sign of an odd byte, and 12 is zero.
FAR_DEVICE unsigned perm(unsigned high, unsigned low, unsigned selectors) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned selector = selectors >> shift & 0xff;
    unsigned byte = selector == 12 ? 0 : 0xff;
    if (selector < 8) {
      byte = bytes >> (8 * selector) & 0xff;
    } else if (selector < 12) {
      byte = (bytes >> (16 * (selector - 8) + 15) & 1) * 0xff;
    }
    result |= byte << shift;
  }
  return result;
}

// ds_bpermute_b32: the address counts bytes, and wraps.
FAR_DEVICE int bpermute(int address, int value) { return sim_shuffle(value, address / 4 % sim_lanes()); }

// v_dot2_f32_f16, without its clamp. The products are exact in fp32.
FAR_DEVICE float dot2(far::Vector<far::Half, 2> a, far::Vector<far::Half, 2> b, float sum, bool) {
  return sim_dot2(__builtin_bit_cast(unsigned, a), __builtin_bit_cast(unsigned, b), sum);
}

template <sim_family kFamily, class Element>
using Operand = far::Vector<Element, kFamily == SIM_RDNA3   ? 16
                                     : kFamily == SIM_RDNA4 ? 8
                                                            : 4>;
template <sim_family kFamily>
using Results = far::Vector<float, kFamily == SIM_CDNA ? 4 : 8>;

template <sim_family kFamily, class Element, bool kBf16>
FAR_DEVICE Results<kFamily> multiply_add(const Operand<kFamily, Element> &a, const Operand<kFamily, Element> &b,
                                         Results<kFamily> sum) {
  sim_multiply_add(kFamily, kBf16, &a, &b, sum.elements);
  return sum;
}

// The three modifiers, which broadcast between lanes, are not modelled: only a literal 0 converts to Zero.
using Zero = decltype(nullptr);
template <class Element, bool kBf16>
FAR_DEVICE Results<SIM_CDNA> mfma(const Operand<SIM_CDNA, Element> &a, const Operand<SIM_CDNA, Element> &b,
                                  Results<SIM_CDNA> sum, Zero, Zero, Zero) {
  return multiply_add<SIM_CDNA, Element, kBf16>(a, b, sum);
}

// Both operands have the same sign here, and nothing is clamped.
template <sim_family kFamily>
using Bytes = far::Vector<int, kFamily == SIM_RDNA3 ? 4 : 2>;
template <sim_family kFamily>
FAR_DEVICE far::Vector<int, 8> multiply_add_bytes(bool a_is_signed, const Bytes<kFamily> &a, bool b_is_signed,
                                                  const Bytes<kFamily> &b, far::Vector<int, 8> sum, bool clamps) {
  if (a_is_signed != b_is_signed || clamps) return {};
  sim_multiply_add_bytes(kFamily, a_is_signed, &a, &b, sum.elements);
  return sum;
}

// v_dot4_i32_i8 and v_dot4_u32_u8, without their clamp.
template <bool kSigned>
FAR_DEVICE unsigned dot4(unsigned a, unsigned b, unsigned sum, bool) {
  return sim_dot4(kSigned, a, b, sum);
}

// v_sad_u8: adds the distances of four pairs of bytes.
FAR_DEVICE unsigned sad(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned first = a >> shift & 0xff, second = b >> shift & 0xff;
    sum += first > second ? first - second : second - first;
  }
  return sum;
}

}  // namespace sim

#define FAR_ATOMIC_ADD sim_add_in_lds
#define __builtin_amdgcn_workgroup_id_x sim_block
#define __builtin_amdgcn_workitem_id_x sim_thread
#define __builtin_amdgcn_s_barrier sim_barrier
#define __builtin_amdgcn_readfirstlane sim_first_lane
#define __builtin_amdgcn_ballot_w64 sim_ballot
#define __builtin_amdgcn_permlanex16 sim::permlanex16
#define __builtin_amdgcn_ds_bpermute sim::bpermute
#define __builtin_amdgcn_perm sim::perm
#define __builtin_amdgcn_fdot2 sim::dot2
#define __builtin_amdgcn_sdot4 sim::dot4<true>
#define __builtin_amdgcn_udot4 sim::dot4<false>
#define __builtin_amdgcn_sad_u8 sim::sad
#define __builtin_amdgcn_exp2f sim_exp2
#define __builtin_amdgcn_logf sim_log2
#define __builtin_amdgcn_rcpf sim_reciprocal
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 sim::multiply_add<SIM_RDNA3, far::Half, false>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 sim::multiply_add<SIM_RDNA3, short, true>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 sim::multiply_add<SIM_RDNA4, far::Half, false>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 sim::multiply_add<SIM_RDNA4, short, true>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 sim::multiply_add_bytes<SIM_RDNA3>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 sim::multiply_add_bytes<SIM_RDNA4>
#define __builtin_amdgcn_mfma_f32_16x16x16f16 sim::mfma<far::Half, false>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k sim::mfma<short, true>

// These order instructions, which only real machine code can get wrong.
#define __builtin_amdgcn_fence(...) static_cast<void>(0)
#define __builtin_amdgcn_sched_barrier(...) static_cast<void>(0)
