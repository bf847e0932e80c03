// Preloaded into a server, this kills it halfway through writing a cache entry.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t write(int fd, const void* bytes, size_t size) {
  static const char kEntryMagic[] = "kiln-e1\n";
  if (size > sizeof kEntryMagic && memcmp(bytes, kEntryMagic, sizeof kEntryMagic - 1) == 0) {
    syscall(SYS_write, fd, bytes, size / 2);
    raise(SIGKILL);
  }
  return syscall(SYS_write, fd, bytes, size);
}
