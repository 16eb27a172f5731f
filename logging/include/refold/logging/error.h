// The errors that refold raises. Each message names what was at fault and the rule it broke.
#pragma once

#include <stdexcept>

namespace refold {

/// The base of every error that bad input can cause. A call that throws one changes no state.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The library or the command was called in a way that it does not allow.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A file could not be read or written.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A file, text or graph is malformed, of another kind, or too new.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// Input is larger than one of the documented limits.
class LimitError : public Error {
 public:
  using Error::Error;
};

/// An operator's arguments break its rule, or arithmetic on sizes overflowed.
class ShapeError : public Error {
 public:
  using Error::Error;
};

/// A question about a size that depends on data has no answer. The message says what to assert.
class DataDependentError : public ShapeError {
 public:
  using ShapeError::ShapeError;
};

/// An operator has no rule, or its rule does not cover these arguments.
class NoRuleError : public Error {
 public:
  using Error::Error;
};

namespace detail {
[[noreturn]] void check_failed(const char* condition, const char* file, int line);
}  // namespace detail

}  // namespace refold

/// Aborts on a broken internal invariant, in every build type. Never use it on input.
#define REFOLD_CHECK(condition)                      \
  (__builtin_expect(static_cast<bool>(condition), 1) \
       ? void()                                      \
       : ::refold::detail::check_failed(#condition, __FILE__, __LINE__))
