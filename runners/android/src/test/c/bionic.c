// Test equipment: what Android's C library has and glibc lacks, so that ExecuTorch's Android build loads under Linux.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char __sF[3 * 152]; // the standard streams, which are written to only just before an abort

int *__errno(void) { return &errno; }
char *__gnu_strerror_r(int number, char *buffer, size_t size) { return strerror_r(number, buffer, size); }
char *__strchr_chk(const char *text, int wanted) { return strchr(text, wanted); }
char *__strrchr_chk(const char *text, int wanted) { return strrchr(text, wanted); }
size_t __strlen_chk(const char *text) { return strlen(text); }
ssize_t __write_chk(int file, const void *bytes, size_t size) { return write(file, bytes, size); }
int __system_property_get(const char *name, char *value) { return name && value ? *value = 0 : 0; }

void android_set_abort_message(const char *message) { fprintf(stderr, "%s\n", message); }
int __android_log_write(int level, const char *tag, const char *text) {
  return fprintf(stderr, "%d %s: %s\n", level, tag, text);
}
int __android_log_vprint(int level, const char *tag, const char *format, va_list values) {
  char text[1024];
  vsnprintf(text, sizeof text, format, values);
  return __android_log_write(level, tag, text);
}
int __android_log_print(int level, const char *tag, const char *format, ...) {
  va_list values;
  va_start(values, format);
  int written = __android_log_vprint(level, tag, format, values);
  va_end(values);
  return written;
}
void __android_log_assert(const char *condition, const char *tag) {
  fprintf(stderr, "%s: %s\n", tag, condition);
  abort();
}
void __assert2(const char *file, int line, const char *function, const char *condition) {
  fprintf(stderr, "%s:%d: %s: %s\n", file, line, function, condition);
  abort();
}

// `sysconf`, by the name that the libraries' copies call it: Android numbers its questions differently.
long sysconF(int question) {
  switch (question) {
  case 39:
  case 40:
    return sysconf(_SC_PAGESIZE);
  case 96:
  case 97:
    return sysconf(_SC_NPROCESSORS_ONLN);
  default:
    return -1;
  }
}

// Likewise `__cxa_atexit`. An app's process is killed, so the libraries' static destructors never run there either.
int __cxa_atexiT(void) { return 0; }
