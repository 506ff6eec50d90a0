#include "cpu/isa.h"

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"
#include "runtime/os.h"

#define CAP_VARIABLE "FLASH_ATTN_ROCM_CPU_ISA"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct cpuid_leaf {
  uint32_t eax, ebx, ecx, edx;
} cpuid_leaf;

/* Zeros where the processor has no such leaf. */
static cpuid_leaf read_cpuid(uint32_t leaf, uint32_t subleaf) {
  cpuid_leaf result = {0};
  (void)__get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

/* XCR0: the register files that the operating system preserves. */
static uint32_t read_saved_state(void) {
  uint32_t low, high;
  /* NOLINTNEXTLINE(portability-no-assembler): compilers disagree on the intrinsic and its header. */
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static far_cpu_isa detect_isa(void) {
  const uint32_t ymm_state = 0x06, zmm_state = 0xe6, avx512_bf16 = 0x20;
  if (!has_all(read_cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return FAR_CPU_PORTABLE;
  const uint32_t state = read_saved_state();
  const cpuid_leaf extended = read_cpuid(7, 0);
  if (!has_all(state, ymm_state) || !has_all(extended.ebx, bit_AVX2)) return FAR_CPU_PORTABLE;
  if (!has_all(state, zmm_state) || !has_all(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) {
    return FAR_CPU_AVX2;
  }
  const bool has_bf16 = extended.eax >= 1 && has_all(read_cpuid(7, 1).eax, avx512_bf16);
  return has_bf16 && has_all(extended.ecx, bit_AVX512VNNI) ? FAR_CPU_AVX512_BF16 : FAR_CPU_AVX512;
}
#else
static far_cpu_isa detect_isa(void) { return FAR_CPU_PORTABLE; }
#endif

/* Cached, because cpuid traps to the hypervisor in a virtual machine. Threads that race store the same value. */
static far_cpu_isa supported_isa(void) {
  static atomic_int cached = -1;
  if (atomic_load(&cached) < 0) atomic_store(&cached, (int)detect_isa());
  return (far_cpu_isa)atomic_load(&cached);
}

/* Skips the spaces, quotes and invisible marks that typing and pasting leave, as _machine/variables.py does. */
static const char *skip_wrapping(const char *text) {
  /* Runs of UTF-8 letters: the bytes that they share, and the range of their last one. */
  static const struct {
    char start[3];
    unsigned char first, last;
  } runs[] = {
      {"", '\t', '\r'},         {"", ' ', ' '},       {"", '"', '"'},
      {"", '\'', '\''},         {"\xc2", 0xa0, 0xa0}, /* The no-break space. */
      {"\xe2\x80", 0x80, 0x8f}, /* U+2000 to U+200F: spaces, some without width, and direction marks. */
      {"\xe2\x80", 0x98, 0x99}, /* Curly single quotes. */
      {"\xe2\x80", 0x9c, 0x9e}, /* Curly double quotes. */
      {"\xe2\x80", 0xaa, 0xaf}, /* U+202A to U+202F: more direction marks. */
      {"\xe2\x81", 0xa0, 0xa4}, /* U+2060 to U+2064: invisible joiners. */
      {"\xe2\x81", 0xa6, 0xaf}, /* U+2066 to U+206F: direction isolates. */
      {"\xe3\x80", 0x80, 0x80}, /* The ideographic space. */
      {"\xef\xbb", 0xbf, 0xbf}, /* The byte order mark. */
  };
  for (size_t i = 0; i < sizeof runs / sizeof *runs;) {
    const char *start = runs[i].start, *rest = text;
    while (*start && *start == *rest) start++, rest++;
    const bool matches = !*start && (unsigned char)*rest >= runs[i].first && (unsigned char)*rest <= runs[i].last;
    if (matches) text = rest + 1;
    i = matches ? 0 : i + 1;
  }
  return text;
}

/* Whether `text` is the lower-case `word`, ignoring its wrapping and letter case, whatever the locale. */
static bool spells(const char *text, const char *word) {
  for (text = skip_wrapping(text); *word; text++, word++) {
    const int letter = *text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text;
    if (letter != *word) return false;
  }
  return *skip_wrapping(text) == '\0';
}

static far_status read_cap(far_cpu_isa *cap, far_error *error) {
  far_variable_room room;
  const char *value = far_os_read_variable(CAP_VARIABLE, &room);
  if (!value || spells(value, "") || spells(value, "avx512")) {
    *cap = FAR_CPU_AVX512_BF16;
  } else if (spells(value, "avx2")) {
    *cap = FAR_CPU_AVX2;
  } else if (spells(value, "portable")) {
    *cap = FAR_CPU_PORTABLE;
  } else {
    return FAR_FAIL(error, FAR_INVALID_ARGUMENT, CAP_VARIABLE " is \"%.100s\"; it must be avx512, avx2 or portable",
                    value);
  }
  return FAR_OK;
}

far_status far_cpu_choose_isa(far_cpu_isa *isa, far_error *error) {
  far_cpu_isa cap;
  FAR_TRY(read_cap(&cap, error));
  const far_cpu_isa supported = supported_isa();
  *isa = cap < supported ? cap : supported;
  return FAR_OK;
}
