// The `refold` executable: prepares the process, and runs the command.
#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "refold/tools/command.h"

namespace {

// The command ends so soon that faults on small pages would be a tenth of its time.
void start_heap_on_huge_pages() {
#ifdef __GLIBC__
  constexpr int bytes = 30 << 20;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 2 * bytes);
  void* const heap = std::aligned_alloc(sysconf(_SC_PAGESIZE), bytes);
  if (heap != nullptr) madvise(heap, bytes, MADV_HUGEPAGE);
  std::free(heap);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  // A write that fails should end in a message and exit 2, with temporary files removed.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  start_heap_on_huge_pages();
  // Without it, the C library looks at /etc/localtime again for the date of each archive member.
  setenv("TZ", ":/etc/localtime", 0);
  // Otherwise an output file could take the number of a closed stderr, and receive the logs.
  if (fcntl(STDERR_FILENO, F_GETFD) < 0) {
    const int nowhere = open("/dev/null", O_WRONLY);
    if (nowhere >= 0 && nowhere != STDERR_FILENO) {
      dup2(nowhere, STDERR_FILENO);
      close(nowhere);
    }
  }
  return refold::tools::run_command(argc, argv);
}
