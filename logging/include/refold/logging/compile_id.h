// Compile ids, which tie log lines, trace records and metrics to one compile of one function.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace refold {

/// Names one attempt at one compile.
struct CompileId {
  std::optional<std::uint32_t> compiled_autograd_id;  ///< Set by `CompiledAutogradScope`.
  std::optional<std::uint32_t> frame_id;              ///< One for each function.
  std::optional<std::uint32_t> frame_compile_id;      ///< Counts that function's compiles.
  std::optional<std::uint32_t> attempt;               ///< Counts that compile's restarts.

  /// Whether no part is set.
  bool empty() const { return *this == CompileId{}; }

  /// The name of tlparse's directory for this id, which elides nothing: `-_0_1_0`.
  std::string directory_name() const;

  /// Reads what `to_string` or `directory_name` wrote; the brackets are optional. An elided attempt
  /// is 0 if there is a frame compile id. Throws `FormatError`.
  static CompileId parse(std::string_view text);

  friend bool operator==(const CompileId&, const CompileId&) = default;
};

/// The id as tlparse shows it: `[0/1]`, `[0/1_2]`, `[!3/0/1]` or `[!3/-/-]`.
std::string to_string(const CompileId& id);

/// The id that this thread's log lines and trace records carry; empty outside every scope.
CompileId current_compile_id();

/// A frame id that no function in this process has yet.
std::uint32_t new_frame_id();

/// Makes `id` this thread's current id until the scope ends.
class CompileIdScope {
 public:
  explicit CompileIdScope(const CompileId& id);
  ~CompileIdScope();
  CompileIdScope(const CompileIdScope&) = delete;
  CompileIdScope& operator=(const CompileIdScope&) = delete;

 private:
  CompileId previous_;
};

/// Gives a compiled-autograd id to every compile that this thread starts until the scope ends.
class CompiledAutogradScope {
 public:
  explicit CompiledAutogradScope(std::uint32_t id) : scope_({.compiled_autograd_id = id}) {}

 private:
  CompileIdScope scope_;
};

}  // namespace refold
