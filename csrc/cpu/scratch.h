/* Carves arrays out of a thread's scratch memory. Without memory it only measures, so one function does both. */
#ifndef FAR_CPU_SCRATCH_H
#define FAR_CPU_SCRATCH_H

#include "cpu/job.h"
#include "cpu/spans.h"

typedef struct scratch_arena {
  char *memory; /* May be NULL. */
  size_t used;
} scratch_arena;

static inline void *carve(scratch_arena *arena, int64_t count, size_t item_bytes) {
  void *items = arena->memory ? arena->memory + arena->used : NULL;
  arena->used += (size_t)round_up(count * (int64_t)item_bytes, FAR_CPU_SCRATCH_ALIGNMENT);
  return items;
}

#endif
