// The two text forms of a compile id, and each thread's current id.
#include "refold/logging/compile_id.h"

#include <fmt/format.h>

#include <atomic>
#include <charconv>
#include <utility>

#include "refold/logging/error.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

using IdPart = std::optional<std::uint32_t>;

constinit thread_local CompileId thread_compile_id;

std::string id_part_text(IdPart part) { return part ? std::to_string(*part) : "-"; }

class CompileIdReader {
 public:
  explicit CompileIdReader(std::string_view text) : text_(text), rest_(text) {}

  CompileId read() {
    const bool is_directory = text_.find('/') == std::string_view::npos;
    const CompileId id = is_directory ? read_directory_name() : read_shown();
    if (!rest_.empty()) fail();
    return id;
  }

 private:
  CompileId read_directory_name() {
    return {part_then('_'), part_then('_'), part_then('_'), part()};
  }

  CompileId read_shown() {
    CompileId id;
    const bool bracketed = take('[');
    if (take('!')) id.compiled_autograd_id = part_then('/');
    id.frame_id = part_then('/');
    id.frame_compile_id = part();
    if (take('_')) {
      id.attempt = part();
    } else if (id.frame_compile_id) {
      id.attempt = 0;
    }
    if (bracketed && !take(']')) fail();
    return id;
  }

  bool take(char expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  IdPart part() {
    if (take('-')) return std::nullopt;
    std::uint32_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) fail();
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  IdPart part_then(char separator) {
    const IdPart value = part();
    if (!take(separator)) fail();
    return value;
  }

  [[noreturn]] void fail() const {
    throw FormatError(fmt::format(
        "'{}' is not a compile id such as [0/1], [0/1_2], [!3/0/1] or -_0_1_0", printable(text_)));
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

std::string CompileId::directory_name() const {
  return fmt::format("{}_{}_{}_{}", id_part_text(compiled_autograd_id), id_part_text(frame_id),
                     id_part_text(frame_compile_id), id_part_text(attempt));
}

CompileId CompileId::parse(std::string_view text) { return CompileIdReader(text).read(); }

std::string to_string(const CompileId& id) {
  std::string text = "[";
  if (id.compiled_autograd_id) text += fmt::format("!{}/", *id.compiled_autograd_id);
  text += fmt::format("{}/{}", id_part_text(id.frame_id), id_part_text(id.frame_compile_id));
  if (id.attempt.value_or(0) != 0) text += fmt::format("_{}", *id.attempt);
  return text + ']';
}

CompileId current_compile_id() { return thread_compile_id; }

std::uint32_t new_frame_id() {
  static std::atomic<std::uint32_t> next{0};
  return next.fetch_add(1, std::memory_order_relaxed);
}

CompileIdScope::CompileIdScope(const CompileId& id)
    : previous_(std::exchange(thread_compile_id, id)) {}

CompileIdScope::~CompileIdScope() { thread_compile_id = previous_; }

}  // namespace refold
