/* Counts by name in memory that several processes map, so that they outlive a process that is killed. */
#ifndef FAR_BASE_SHARED_COUNTS_H
#define FAR_BASE_SHARED_COUNTS_H

#include <stddef.h>

/* At most once. `table` starts as zeros, is 8-byte aligned and stays mapped. _cli/run/counts.py reads it. */
void far_share_counts(void *table, size_t bytes);

/* Does nothing without a table, or for a new name once the table is full. */
void far_add_shared_count(const char *name);

#endif
