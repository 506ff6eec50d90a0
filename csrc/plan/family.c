#include "plan/family.h"

#include <string.h>

#include "tiles/cdna.h"
#include "tiles/nvidia.h"
#include "tiles/rdna3.h"
#include "tiles/rdna4.h"

/* The AMD figures are estimates. On RDNA a multiprocessor is a workgroup processor, whose 128 KiB of LDS hold two to
 * three large workgroups, or six for decode. The gains of 8 bits are a tenth less than the hot loops' cycles say. */
#define RDNA \
  .platform = FAR_HIP, .wave_size = 32, .occupying_waves = 16, .occupying_decode_waves = 12, .cache_bytes = 8 << 20
#define GCN \
  .platform = FAR_HIP, .wave_size = 64, .occupying_waves = 8, .occupying_decode_waves = 4, .cache_bytes = 4 << 20
#define TILES(name)                                                                                              \
  .tiles = far_##name##_tiles, .sparse_tiles = far_##name##_sparse_tiles, .wide_tiles = far_##name##_wide_tiles, \
  .backward_tiles = far_##name##_backward_tiles, .alternatives = &far_##name##_alternatives
#define CDNA GCN, TILES(cdna), .builds = FAR_CDNA_BUILDS, .matrix_gflops = 400, .vector_gflops = 50

const far_family far_rdna1_family = {RDNA, .builds = FAR_RDNA1_BUILDS, .vector_gflops = 80};
const far_family far_rdna2_family = {RDNA, .builds = FAR_RDNA2_BUILDS, .has_dot_products = true, .vector_gflops = 100,
                                     .int8_percent = {140, 160}};
const far_family far_rdna3_family = {RDNA,
                                     TILES(rdna3),
                                     .builds = FAR_RDNA3_BUILDS,
                                     .matrix_gflops = 430,
                                     .vector_gflops = 160,
                                     .int8_percent = {100, 100}};
const far_family far_rdna4_family = {RDNA,
                                     TILES(rdna4),
                                     .builds = FAR_RDNA4_BUILDS,
                                     .matrix_gflops = 1250,
                                     .vector_gflops = 180,
                                     .int8_percent = {130, 145}};
const far_family far_gcn_family = {GCN, .builds = FAR_GCN_BUILDS, .vector_gflops = 45};
const far_family far_cdna_family = {CDNA};
static const far_family gfx90a = {CDNA, .flushes_subnormals = true};

const far_family far_nvidia_family = {FAR_NVIDIA_FACTS,
                                      .builds = FAR_NVIDIA_BUILDS,
                                      .wide_tiles = far_nvidia_wide_tiles,
                                      .backward_tiles = far_nvidia_backward_tiles,
                                      .matrix_gflops = 200,
                                      .vector_gflops = 45};

#define TARGET(prefix, name) {prefix, &far_##name##_family},

const far_family *far_family_of(const char *target) {
  static const struct {
    const char *prefix;
    const far_family *family;
  } prefixes[] = {{"gfx90a", &gfx90a}, FAR_TARGETS(TARGET)};
  for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
    if (strncmp(target, prefixes[i].prefix, strlen(prefixes[i].prefix)) == 0) return prefixes[i].family;
  }
  return NULL;
}
