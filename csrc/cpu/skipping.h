/* Which panels of rows need a tile of keys. It is decided on whole tiles, so that what is skipped does not depend on
 * how rows are dealt to tasks. */
#ifndef FAR_CPU_SKIPPING_H
#define FAR_CPU_SKIPPING_H

#include "cpu/panel.h"

/* Whether the block mask shows the block to any of the panel's rows. */
INLINE bool sees_block(const far_mask *blocks, const row_panel *panel, int64_t key) {
  const int64_t rows = panel->blocks_differ ? span_length(panel->rows) : 1;
  for (int64_t row = 0; row < rows; row++) {
    if (shows_key(blocks, panel->block_rows[row], key)) return true;
  }
  return false;
}

/* A panel and a tile that the window leaves it. */
INLINE bool needs_tile(const far_cpu_plan *plan, const row_panel *panel, far_span tile) {
  if (span_length(span_overlap(panel->keys, tile)) == 0) return false;
  return !plan->args->block_mask.data || sees_block(&plan->args->block_mask, panel, tile.begin);
}

#endif
