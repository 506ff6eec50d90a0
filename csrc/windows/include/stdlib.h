#ifndef FAR_WINDOWS_STDLIB_H
#define FAR_WINDOWS_STDLIB_H

#include "far_import.h"

FAR_IMPORT void *malloc(size_t bytes);
FAR_IMPORT void *calloc(size_t count, size_t bytes);
FAR_IMPORT void *realloc(void *memory, size_t bytes);
FAR_IMPORT void free(void *memory);
FAR_IMPORT wchar_t *_wgetenv(const wchar_t *name);
FAR_IMPORT wchar_t *_wfullpath(wchar_t *result, const wchar_t *path, size_t capacity);

#endif
