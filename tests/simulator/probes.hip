// Kernels that test the models themselves. Their one buffer is args.q.data.
#include "common/entry.h"

using far::thread_index;
using far::u32;

// One lane's registers. RDNA4 and CDNA use only the first of each.
struct Registers {
  far::Vector<short, 16> a, b;
  far::Vector<float, 8> sum;
};

template <class T>
FAR_DEVICE T &own(const far_forward_kernel_args &args) {
  return reinterpret_cast<T *>(args.q.data)[thread_index()];
}

#define MATRIX_PROBE(name, builtin, Element, count, ...)                                                           \
  FAR_KERNEL(FAR_WAVE_SIZE) void name(const far_forward_kernel_args args) {                                        \
    using Operand = far::Vector<Element, count>;                                                                   \
    Registers &lane = own<Registers>(args);                                                                        \
    auto &sum = reinterpret_cast<far::Vector<float, count == 4 ? 4 : 8> &>(lane.sum);                              \
    sum = builtin(far::load_as<Operand>(&lane.a), far::load_as<Operand>(&lane.b), sum __VA_OPT__(, ) __VA_ARGS__); \
  }
#if FAR_WAVE_SIZE == 32
MATRIX_PROBE(rdna3_fp16, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32, far::Half, 16)
MATRIX_PROBE(rdna3_bf16, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32, short, 16)
MATRIX_PROBE(rdna4_fp16, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12, far::Half, 8)
MATRIX_PROBE(rdna4_bf16, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12, short, 8)

#define BYTE_PROBE(name, builtin, words, is_signed)                                                                  \
  FAR_KERNEL(FAR_WAVE_SIZE) void name(const far_forward_kernel_args args) {                                          \
    using Operand = far::Vector<int, words>;                                                                         \
    Registers &lane = own<Registers>(args);                                                                          \
    auto &sum = reinterpret_cast<far::Vector<int, 8> &>(lane.sum);                                                   \
    sum = builtin(is_signed, far::load_as<Operand>(&lane.a), is_signed, far::load_as<Operand>(&lane.b), sum, false); \
  }
BYTE_PROBE(rdna3_int8, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32, 4, true)
BYTE_PROBE(rdna3_uint8, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32, 4, false)
BYTE_PROBE(rdna4_int8, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12, 2, true)
BYTE_PROBE(rdna4_uint8, __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12, 2, false)
#else
MATRIX_PROBE(cdna_fp16, __builtin_amdgcn_mfma_f32_16x16x16f16, far::Half, 4, 0, 0, 0)
MATRIX_PROBE(cdna_bf16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k, short, 4, 0, 0, 0)
#endif

FAR_KERNEL(1024) void round_to_fp16(const far_forward_kernel_args args) {
  own<u32>(args) = far::pack<far::Dtype::fp16>(own<float>(args), 0.0f);
}

FAR_KERNEL(64) void dot_product(const far_forward_kernel_args args) {
  using Pair = far::Vector<far::Half, 2>;
  auto &words = own<far::Vector<float, 4>>(args);
  words[3] = __builtin_amdgcn_fdot2(far::load_as<Pair>(&words[0]), far::load_as<Pair>(&words[1]), words[2], false);
}

FAR_KERNEL(128) void from_lane_33_further(const far_forward_kernel_args args) {
  own<int>(args) = __builtin_amdgcn_ds_bpermute(4 * (thread_index() + 33), own<int>(args));
}

// ---- Each of these must fault ----

FAR_KERNEL(64) void varying_first_lane(const far_forward_kernel_args) { far::uniform(thread_index()); }

FAR_KERNEL(64) void exchange_in_both_branches(const far_forward_kernel_args args) {
  own<float>(args) = thread_index() % 2 ? far::from_lane_xor(1.0f, 16) : far::from_lane_xor(2.0f, 16);
}

FAR_KERNEL(64) void barrier_in_some_lanes(const far_forward_kernel_args) {
  if (thread_index() % 2) far::workgroup_barrier();
}

FAR_KERNEL(64) void barrier_in_one_wave(const far_forward_kernel_args) {
  if (far::wave_index() == 1) far::workgroup_barrier();
}

FAR_KERNEL(64) void misaligned_load(const far_forward_kernel_args args) {
  own<u32>(args) = far::load_as<far::Vector<u32, 4>>(args.q.data + 8)[0];
}

FAR_KERNEL(64) void load_before_buffer(const far_forward_kernel_args args) { own<char>(args) = args.q.data[-1]; }

FAR_KERNEL(64) void store_past_lds(const far_forward_kernel_args) {
  FAR_LDS u32 words[63];
  far::store_as(static_cast<u32 *>(words) + thread_index(), 0U);
}

FAR_KERNEL(64) void index_past_registers(const far_forward_kernel_args args) {
  u32 words[63] = {};
  own<u32>(args) = words[thread_index()];
}

FAR_KERNEL(64) void index_past_vector(const far_forward_kernel_args args) {
  far::Chunk chunks[2] = {};
  own<u32>(args) = chunks[0][thread_index() / 63 * 5];  // 4 would pass: it only points just past the end.
}

FAR_KERNEL(64) void overflow(const far_forward_kernel_args args) {
  own<int>(args) = 0x7fffffff + static_cast<int>(thread_index() / 63);
}

// Not a fault, but NaN.
FAR_KERNEL(64) void load_fresh_lds(const far_forward_kernel_args args) {
  FAR_LDS float values[64];
  own<float>(args) = values[thread_index()];
}
