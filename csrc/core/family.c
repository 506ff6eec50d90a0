#include "core/family.h"

#include <string.h>

#define MIB (1024LL * 1024)

/* The AMD figures are estimates. On RDNA a multiprocessor is a workgroup processor, whose 128 KiB of LDS hold two to
 * three large workgroups, or six for decode. */
#define RDNA \
  .platform = FAR_HIP, .wave_size = 32, .resident_waves = 16, .resident_decode_waves = 12, .cache_bytes = 8 * MIB
#define GCN \
  .platform = FAR_HIP, .wave_size = 64, .resident_waves = 8, .resident_decode_waves = 4, .cache_bytes = 4 * MIB

static const far_family rdna1 = {RDNA, .vector_gflops = 80};
static const far_family rdna2 = {RDNA, .has_dot_products = 1, .vector_gflops = 100};
static const far_family rdna3 = {RDNA,
                                 .tiles = far_rdna3_tiles,
                                 .wide_tiles = far_rdna3_wide_tiles,
                                 .backward_tiles = far_rdna3_backward_tiles,
                                 .alternatives = &far_rdna3_alternatives,
                                 .matrix_gflops = 430,
                                 .vector_gflops = 160};
static const far_family rdna4 = {RDNA,
                                 .tiles = far_rdna4_tiles,
                                 .wide_tiles = far_rdna4_wide_tiles,
                                 .backward_tiles = far_rdna4_backward_tiles,
                                 .alternatives = &far_rdna4_alternatives,
                                 .matrix_gflops = 1250,
                                 .vector_gflops = 180};
static const far_family gcn = {GCN, .vector_gflops = 45};
#define CDNA                                                                                                  \
  GCN, .tiles = far_cdna_tiles, .wide_tiles = far_cdna_wide_tiles, .backward_tiles = far_cdna_backward_tiles, \
      .alternatives = &far_cdna_alternatives, .matrix_gflops = 400, .vector_gflops = 50
static const far_family cdna2 = {CDNA, .flushes_subnormals = true};
static const far_family cdna = {CDNA};

/* Residency and cache share were measured on Hopper. */
#define NVIDIA                                                                                                \
  .platform = FAR_CUDA, .wave_size = 32, .tiles = far_nvidia_tiles, .alternatives = &far_nvidia_alternatives, \
  .resident_waves = 8, .resident_decode_waves = 3, .decode_bytes = 48 * 1024, .paged_decoders = 4,            \
  .cache_bytes = 16 * MIB

static const far_family nvidia = {NVIDIA, .wide_tiles = far_nvidia_wide_tiles,
                                  .backward_tiles = far_nvidia_backward_tiles, .matrix_gflops = 200,
                                  .vector_gflops = 45};
static const far_family hopper = {NVIDIA,
                                  .wide_tiles = far_hopper_wide_tiles,
                                  .backward_tiles = far_hopper_backward_tiles,
                                  .is_hopper = true,
                                  .matrix_gflops = 1000,
                                  .vector_gflops = 120};

const char far_supported_targets[] =
    "gfx900, gfx906, gfx908, gfx90a, gfx90c, gfx942, gfx950, gfx101x, gfx103x, gfx110x, gfx115x, gfx120x, or sm_80 and "
    "later";

const far_family *far_family_of(const char *target) {
  static const struct {
    const char *prefix;
    const far_family *family;
  } prefixes[] = {
      {"gfx900", &gcn},   {"gfx906", &gcn},   {"gfx908", &gcn},   {"gfx90c", &gcn},   {"gfx90a", &cdna2},
      {"gfx942", &cdna},  {"gfx950", &cdna},  {"gfx101", &rdna1}, {"gfx103", &rdna2}, {"gfx110", &rdna3},
      {"gfx115", &rdna3}, {"gfx120", &rdna4}, {"sm_8", &nvidia},  {"sm_90", &hopper}, {"sm_1", &nvidia},
  };
  for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
    if (strncmp(target, prefixes[i].prefix, strlen(prefixes[i].prefix)) == 0) return prefixes[i].family;
  }
  return NULL;
}
