/* Tells whether the thread that first touches some pages holds the GIL at that moment. */
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>

int PyGILState_Check(void);

volatile int held_the_gil;
static void *pages;
static size_t length;
static struct sigaction previous;

static void on_touch(int number) {
  held_the_gil = PyGILState_Check();
  mprotect(pages, length, PROT_READ | PROT_WRITE);
  sigaction(number, &previous, NULL);
}

void watch(void *start, size_t bytes) {
  held_the_gil = -1;
  pages = start;
  length = bytes;
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_touch}, &previous);
  mprotect(pages, length, PROT_NONE);
}
