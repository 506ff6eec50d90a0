/* Device memory, and a check of every load and store. Kernels are built with the compiler's sanitizer hooks but not its
 * run time, so bounds are exact to the byte, nothing needs preloading, and a fault only fails the launch. */
#include <string.h>
#include <sys/mman.h>

#include "machine.h"

enum { PAGE = 4096, LDS_BYTES = 64 * 1024, MOST_BUFFERS = 256, POISON = 0xff /* NaN in every format. */ };

/* ---- Global memory ---- */

static struct buffer {
  sim_range range;
  int device;
} buffers[MOST_BUFFERS];
static size_t buffer_count;

static bool holds(sim_range range, uintptr_t start, size_t bytes) {
  return start - range.start <= range.bytes && bytes <= range.bytes - (start - range.start);
}

/* Pages cost nothing until touched. An unused one on each side keeps an overrun out of the next buffer. */
void *sim_allocate(int device, size_t bytes) {
  if (buffer_count == MOST_BUFFERS) return NULL;
  char *pages =
      mmap(NULL, bytes + 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return NULL;
  buffers[buffer_count++] = (struct buffer){{(uintptr_t)(pages + PAGE), bytes}, device};
  return pages + PAGE;
}

static struct buffer *find_buffer(uintptr_t start, size_t bytes) {
  for (size_t i = buffer_count; i-- > 0;) {
    if (holds(buffers[i].range, start, bytes)) return &buffers[i];
  }
  return NULL;
}

bool sim_is_allocated(const void *start, size_t bytes) { return find_buffer((uintptr_t)start, bytes) != NULL; }

bool sim_free(void *start) {
  struct buffer *buffer = find_buffer((uintptr_t)start, 0);
  if (!buffer || buffer->range.start != (uintptr_t)start) return false;
  munmap((char *)start - PAGE, buffer->range.bytes + 2 * PAGE);
  *buffer = buffers[--buffer_count];
  return true;
}

/* ---- LDS ---- */

enum { SEVERAL = SIM_MOST_THREADS + 1, ATOMICS };

/* For each 16 bits, who has used them since the last barrier: nobody (0), a thread's index + 1, SEVERAL or ATOMICS. */
static struct users {
  uint16_t reader, writer;
} users[LDS_BYTES / 2];

static const sim_module *module;
static sim_range lds;
static uint64_t barriers;

void sim_start_workgroup(const sim_module *running) {
  module = running;
  lds = (sim_range){0};
  memset(users, 0, sizeof users);
}

void sim_pass_barrier(void) {
  memset(users, 0, (lds.bytes + 1) / 2 * sizeof *users);
  barriers++;
}

/* A kernel's LDS is the first FAR_LDS variable that it touches. A second would look like an overrun. */
static void claim_lds(uintptr_t start) {
  for (size_t i = 0; i < module->lds_count; i++) {
    if (holds(module->lds[i], start, 1)) lds = module->lds[i];
  }
  if (lds.bytes > LDS_BYTES) sim_fault("%zu bytes of LDS, above the limit of %d", lds.bytes, LDS_BYTES);
  if (lds.bytes) memset((void *)lds.start, POISON, lds.bytes);
}

static void check_for_race(size_t offset, size_t bytes, bool store, uint16_t self) {
  for (struct users *used = &users[offset / 2]; used < &users[(offset + bytes + 1) / 2]; used++) {
    if ((used->writer && used->writer != self) || (store && used->reader && used->reader != self)) {
      sim_fault("LDS race: %s at byte %zu, which another thread has %s since the last barrier",
                store ? "store" : "load", offset, used->writer ? "written" : "read");
    }
    if (store) {
      used->writer = self;
    } else {
      used->reader = used->reader && used->reader != self ? SEVERAL : self;
    }
  }
}

void sim_add_in_lds(unsigned *sum, unsigned term) {
  if (!holds(lds, (uintptr_t)sum, sizeof *sum)) sim_fault("atomic addition outside LDS, at %p", (void *)sum);
  check_for_race((uintptr_t)sum - lds.start, sizeof *sum, true, ATOMICS);
  *sum += term;
}

/* Where tests may collect LDS accesses, as banks.py reads them. Those past the room are only counted. */
struct lds_access {
  uint64_t barriers, place, thread, offset, bytes, store;
} *sim_lds_trace;
size_t sim_lds_trace_room, sim_lds_trace_length;

static void trace(size_t offset, size_t bytes, bool store) {
  if (sim_lds_trace && sim_lds_trace_length++ < sim_lds_trace_room) {
    sim_lds_trace[sim_lds_trace_length - 1] =
        (struct lds_access){barriers, sim_place(), sim_thread(), offset, bytes, store};
  }
}

/* ---- Every access ---- */

static void check_memory(uintptr_t start, size_t bytes, bool store) {
  if (!store && holds(module->constants, start, bytes)) return;
  const char *access = store ? "store" : "load";
  if (!lds.bytes) claim_lds(start);
  if (holds(lds, start, bytes)) {
    check_for_race(start - lds.start, bytes, store, (uint16_t)(sim_thread() + 1));
    trace(start - lds.start, bytes, store);
  } else {
    const struct buffer *buffer = find_buffer(start, bytes);
    if (!buffer) {
      sim_fault("%s of %zu bytes out of bounds, at %#zx; LDS has %zu bytes at %#zx", access, bytes, (size_t)start,
                lds.bytes, (size_t)lds.start);
    }
    if (buffer->device != module->device) sim_fault("%s in the memory of device %d", access, buffer->device);
  }
  const size_t alignment = (bytes | 16) & -(bytes | 16);
  if (start % alignment) sim_fault("misaligned %s of %zu bytes at %#zx", access, bytes, (size_t)start);
}

static inline void check(const void *start, size_t bytes, bool store) {
  const bool in_registers = (uintptr_t)start - (uintptr_t)sim_stack < SIM_STACK_BYTES;
  if (!in_registers) check_memory((uintptr_t)start, bytes, store);
}

#define HOOKS(bytes)                                                             \
  void __asan_load##bytes##_noabort(void *start) { check(start, bytes, false); } \
  void __asan_store##bytes##_noabort(void *start) { check(start, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __asan_loadN_noabort(void *start, size_t bytes) { check(start, bytes, false); }
void __asan_storeN_noabort(void *start, size_t bytes) { check(start, bytes, true); }

void *__asan_memcpy(void *to, const void *from, size_t bytes) {
  check(from, bytes, false);
  check(to, bytes, true);
  return memmove(to, from, bytes);
}

void *__asan_memset(void *to, int value, size_t bytes) {
  check(to, bytes, true);
  return memset(to, value, bytes);
}

/* ---- Undefined behaviour, which a GPU compiler may turn into anything ---- */

typedef struct source_line {
  const char *file;
  unsigned line;
} source_line;

#define UNDEFINED(name) \
  void __ubsan_handle_##name(const source_line *at) { sim_fault(#name " at %s:%u", at->file, at->line); }
UNDEFINED(out_of_bounds)
UNDEFINED(add_overflow)
UNDEFINED(sub_overflow)
UNDEFINED(mul_overflow)
UNDEFINED(negate_overflow)
UNDEFINED(divrem_overflow)
