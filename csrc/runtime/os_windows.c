#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#include "base/error.h"
#include "runtime/os.h"

/* Reports the failure of the last Windows call, in the user's language. */
static far_status fail(const char *action, const char *path, far_error *error) {
  const DWORD code = GetLastError();
  enum { MOST_LETTERS = 200 };
  wchar_t wide[MOST_LETTERS];
  char reason[3 * MOST_LETTERS] = {0};
  const DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  DWORD length = FormatMessageW(flags, NULL, code, 0, wide, MOST_LETTERS, NULL);
  while (length > 0 && wide[length - 1] == L' ') length--;
  if (length > 0) WideCharToMultiByte(CP_UTF8, 0, wide, (int)length, reason, sizeof reason - 1, NULL, NULL);
  return FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot %s %s: %s (error %lu)", action, path, reason, code);
}

/* The absolute UTF-16 path, with backslashes. The caller frees it. */
static far_status widen_path(const char *path, wchar_t **result, far_error *error) {
  const int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
  if (length == 0) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "the path %s is not UTF-8", path);
  wchar_t *wide = malloc((size_t)length * sizeof *wide);
  if (!wide) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
  *result = _wfullpath(NULL, wide, 0);
  free(wide);
  return *result ? FAR_OK : FAR_FAIL(error, FAR_INVALID_ARGUMENT, "%s is not a valid path", path);
}

/* The modules of this process in the order of loading, or NULL. The caller frees them. */
static HMODULE *list_modules(size_t *count) {
  HMODULE *modules = NULL;
  DWORD capacity = 0;
  DWORD needed = 256 * sizeof *modules;
  while (needed > capacity) { /* Another thread may load more between two rounds. */
    free((void *)modules);
    capacity = needed;
    modules = (HMODULE *)malloc(capacity);
    if (!modules || !K32EnumProcessModules(GetCurrentProcess(), modules, capacity, &needed)) {
      free((void *)modules);
      return NULL;
    }
  }
  *count = needed / sizeof *modules;
  return modules;
}

static bool has_stem(HMODULE module, const wchar_t *stem) {
  wchar_t name[MAX_PATH] = {0};
  const size_t length = wcslen(stem);
  if (K32GetModuleBaseNameW(GetCurrentProcess(), module, name, MAX_PATH - 1) <= length) return false;
  if (_wcsnicmp(name, stem, length) != 0) return false;
  /* "cuda" must not find cudart64_12.dll. Wheels may append "-<hash>" to a bundled library's name. */
  const wchar_t *rest = name + length;
  return rest[0] == L'.' || rest[0] == L'-' || (rest[0] == L'_' && rest[1] >= L'0' && rest[1] <= L'9');
}

static bool is_in_system_folder(HMODULE module) {
  wchar_t folder[MAX_PATH];
  wchar_t path[MAX_PATH];
  const unsigned length = GetSystemDirectoryW(folder, MAX_PATH);
  return length > 0 && length < MAX_PATH && GetModuleFileNameW(module, path, MAX_PATH) > length &&
         _wcsnicmp(path, folder, length) == 0 && path[length] == L'\\';
}

/* Asking the loader by name would find the display driver's HIP in System32, whose streams are not torch's.
 * A copy from there is taken only if the process has loaded it and no other. */
far_library *far_os_find_loaded_library(const char *stem) {
  wchar_t wide_stem[MAX_PATH];
  if (!MultiByteToWideChar(CP_UTF8, 0, stem, -1, wide_stem, MAX_PATH)) return NULL;
  size_t count = 0;
  HMODULE *modules = list_modules(&count);
  HMODULE best = NULL;
  for (size_t i = 0; i < count; i++) {
    if (has_stem(modules[i], wide_stem) && (!best || is_in_system_folder(best))) best = modules[i];
  }
  free((void *)modules);
  HMODULE pinned = NULL;
  if (best) GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, best, &pinned);
  return pinned;
}

far_status far_os_load_library(const char *path, far_library **library, far_error *error) {
  wchar_t *wide = NULL;
  FAR_TRY(widen_path(path, &wide, error));
  /* Its own dependencies are looked for beside it first. */
  *library = LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  const far_status status = *library ? FAR_OK : fail("load", path, error);
  free(wide);
  return status;
}

far_symbol far_os_find_symbol(far_library *library, const char *name) { return GetProcAddress(library, name); }

static far_status read_handle(HANDLE file, const char *path, void **contents, size_t *bytes, far_error *error) {
  long long size = 0;
  if (!GetFileSizeEx(file, &size)) return fail("read", path, error);
  void *buffer = malloc((size_t)size + 1); /* An empty file still gets a buffer. */
  if (!buffer) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of memory reading %s", path);
  DWORD bytes_read = 0;
  if (!ReadFile(file, buffer, (DWORD)size, &bytes_read, NULL) || bytes_read != size) {
    free(buffer);
    return FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot read all of %s", path);
  }
  *contents = buffer;
  *bytes = (size_t)size;
  return FAR_OK;
}

far_status far_os_read_file(const char *path, void **contents, size_t *bytes, far_error *error) {
  wchar_t *wide = NULL;
  FAR_TRY(widen_path(path, &wide, error));
  HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
  const bool opened = file != INVALID_HANDLE_VALUE; /* NOLINT(performance-no-int-to-ptr) */
  const far_status status = opened ? read_handle(file, path, contents, bytes, error) : fail("open", path, error);
  if (opened) CloseHandle(file);
  free(wide);
  return status;
}

static SRWLOCK library_lock = SRWLOCK_INIT;

void far_os_lock(void) { AcquireSRWLockExclusive(&library_lock); }
void far_os_unlock(void) { ReleaseSRWLockExclusive(&library_lock); }

typedef struct worker {
  HANDLE thread;
  int64_t index;
  far_range_fn body;
  void *context;
} worker;

static DWORD run_worker(void *argument) {
  const worker *self = argument;
  self->body(self->index, self->index + 1, self->context);
  return 0;
}

void far_os_run_threads(int64_t threads, far_range_fn body, void *context) {
  worker *workers = calloc((size_t)threads, sizeof *workers);
  for (int64_t i = 1; workers && i < threads; i++) {
    workers[i] = (worker){.index = i, .body = body, .context = context};
    workers[i].thread = CreateThread(NULL, 0, run_worker, &workers[i], 0, NULL);
  }
  for (int64_t i = 0; i < threads; i++) {
    if (workers && workers[i].thread) {
      WaitForSingleObject(workers[i].thread, INFINITE);
      CloseHandle(workers[i].thread);
    } else {
      body(i, i + 1, context);
    }
  }
  free(workers);
}

/* getenv would answer in the ANSI code page, with a question mark for each letter that it lacks. */
const char *far_os_read_variable(const char *name, far_variable_room *room) {
  wchar_t wide_name[MAX_PATH];
  if (!MultiByteToWideChar(CP_UTF8, 0, name, -1, wide_name, MAX_PATH)) return NULL;
  const wchar_t *value = _wgetenv(wide_name);
  if (!value) return NULL;
  const size_t most = (sizeof room->text - 1) / 3, length = wcslen(value);
  const int bytes = WideCharToMultiByte(CP_UTF8, 0, value, (int)(length < most ? length : most), room->text,
                                        sizeof room->text - 1, NULL, NULL);
  room->text[bytes] = '\0';
  return room->text;
}
