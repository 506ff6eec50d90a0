#include "base/counters.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/shared_counts.h"
#include "flash_attn_rocm.h"

/* An append-only list, so readers need no lock. */
struct far_counter {
  far_counter *_Atomic next;
  _Atomic uint64_t calls;
  char name[];
};

static far_counter *_Atomic first_counter;

far_counter *far_counter_named(const char *name) {
  for (far_counter *_Atomic *link = &first_counter;;) {
    far_counter *counter = atomic_load(link);
    if (!counter) {
      const size_t name_bytes = strlen(name) + 1;
      far_counter *added = calloc(1, sizeof *added + name_bytes);
      if (!added) return NULL;
      memcpy(added->name, name, name_bytes);
      if (atomic_compare_exchange_strong(link, &counter, added)) return added;
      free(added); /* Another thread got there first; `counter` is now what it added. */
    }
    if (strcmp(counter->name, name) == 0) return counter;
    link = &counter->next;
  }
}

void far_count_call(far_counter *counter) {
  if (!counter) return;
  atomic_fetch_add_explicit(&counter->calls, 1, memory_order_relaxed);
  far_add_shared_count(counter->name);
}

int far_kernel_calls(size_t index, const char **name, uint64_t *calls) {
  far_counter *counter = atomic_load(&first_counter);
  for (; counter && index > 0; index--) counter = atomic_load(&counter->next);
  if (!counter) return 0;
  if (name) *name = counter->name;
  if (calls) *calls = atomic_load_explicit(&counter->calls, memory_order_relaxed);
  return 1;
}
