#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

/* The bytes of the UTF-8 character that starts here, or 0 if none does. */
static int character_bytes(const unsigned char *text) {
  const int first = text[0];
  if (first < 0x80) return 1;
  const int bytes = first < 0xC2 || first > 0xF4 ? 0 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
  /* The second byte rules out overlong forms, surrogates, and what lies beyond Unicode. */
  const int least = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
  const int most = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
  if (text[1] < least || text[1] > most) return 0;
  for (int i = 2; i < bytes; i++) {
    if (text[i] < 0x80 || text[i] > 0xBF) return 0;
  }
  return bytes;
}

/* A message may quote text in a legacy code page, or be cut within a character. torch would then raise a decoding error
 * in its place. */
static void make_utf8(unsigned char *text) {
  while (*text) {
    if (character_bytes(text) == 0) *text = '?';
    text += character_bytes(text);
  }
}

void far_set_error(far_error *error, const char *format, ...) {
  if (!error) return;
  va_list values;
  va_start(values, format);
  (void)vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  make_utf8((unsigned char *)error->message);
}
