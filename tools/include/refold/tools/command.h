// The `refold` command as a function, for `main` and for the Python package.
#pragma once

namespace refold::tools {

/// Runs the command, with `argv[0]` as the program's name, and returns its exit code. It writes to
/// the process's stdout and stderr, and throws nothing. The caller should ignore `SIGPIPE` and
/// `SIGXFSZ`, so that a write that fails is reported.
int run_command(int argc, const char* const* argv) noexcept;

}  // namespace refold::tools
