/* Takes the largest of some numbers, in linear time whatever they are. Of equal ones it takes the first. */
#ifndef FAR_CPU_SELECTION_H
#define FAR_CPU_SELECTION_H

#include "cpu/vector.h"

/* An integer in the order of the floats, from 0 to INT32_MAX. It drops their last bit. NaNs lie at the ends. */
INLINE ivec ranks_of(vec values) {
  const ivec bits = (ivec)values;
  return (ivec)((uvec)(bits ^ ((bits >> 31) | INT32_MIN)) >> 1);
}

typedef struct selection {
  int32_t least; /* The lowest rank taken. */
  int64_t ties;  /* How many of that rank are still to be taken. */
} selection;

INLINE int32_t count_above(const int32_t *ranks, int64_t count, int32_t rank) {
  int32_t above = 0;
  for (int64_t i = 0; i < count; i++) above += ranks[i] > rank;
  return above;
}

/* `wanted` is from 1 to `count`. */
ROUTINE selection select_largest(const int32_t *ranks, int64_t count, int64_t wanted) {
  int32_t least = 0;
  for (int32_t bit = 1 << 30; bit > 0; bit /= 2) {
    const int32_t reached = count_above(ranks, count, (least | bit) - 1);
    if (reached >= wanted) least |= bit;
    if (reached == wanted) break;
  }
  return (selection){least, wanted - count_above(ranks, count, least)};
}

/* Call it for each of the ranks in order. */
INLINE bool take(selection *chosen, int32_t rank) {
  if (rank == chosen->least) return chosen->ties-- > 0;
  return rank > chosen->least;
}

#endif
