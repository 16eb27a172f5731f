// The `refold` executable: prepares the process, and runs the command.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "refold/tools/command.h"

int main(int argc, char** argv) {
  // A write that fails should end in a message and exit 2, with temporary files removed.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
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
