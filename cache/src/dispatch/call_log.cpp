// Counting and explaining calls: the `ops` channel, bypasses, and what a body's calls have done.
#include <fmt/format.h>

#include "dispatch/dispatcher.h"
#include "refold/logging/channel.h"

namespace refold::detail {
namespace {

std::string at_source(std::string_view source) {
  return source.empty() ? "" : fmt::format(" at {}", source);
}

std::string describe_fault(const Verdict& verdict) {
  if (verdict.body.empty()) return "";
  std::string body = fmt::format("; in body {}", verdict.body);
  if (verdict.inner_op == nullptr) return body;
  return fmt::format("{}, because of {}{}", body, verdict.inner_op->name(),
                     at_source(verdict.inner_source));
}

}  // namespace

void Dispatcher::log_call(const Operator& op, std::span<const Argument> arguments) const {
  std::string list;
  for (const Argument& argument : arguments) {
    bool printable = true;
    for_each_leaf(std::span(&argument, 1), [&](const Argument& leaf) {
      printable = printable && (!leaf.is_tensor() || tag_.made(leaf.tensor().storage));
    });
    list += list.empty() ? "" : ", ";
    if (argument.kind() == ArgumentKind::subgraph) {
      list += argument.subgraph().identifier();
    } else {
      list += printable ? to_string(argument, mode_.shapes()) : "<of another mode>";
    }
  }
  REFOLD_LOG(channels::ops, "{}{}({}){}", std::string(2 * depth_, ' '), op.name(), list,
             at_source(mode_.location().source));
}

void Dispatcher::note_bypass(const Operator& op, const Verdict& verdict, BypassStage stage) {
  ++cache_.counts(&op).bypasses_by_reason[static_cast<size_t>(verdict.reason)];
  constexpr std::array<std::string_view, 3> stages = {
      "its key could not be made", "its result could not be stored", "remembered from before"};
  REFOLD_LOG(channels::hierarchical_compile, "cache bypass: {}{}: {} ({}){}", op.name(),
             at_source(mode_.location().source), to_string(verdict.reason),
             stages[static_cast<size_t>(stage)], describe_fault(verdict));
}

void Dispatcher::note_in_body(const Operator& op, const Verdict& verdict) {
  // A change to the metadata of a value inside the body is over when the body returns.
  if (verdict.reason == BypassReason::metadata_change) return;
  std::optional<Verdict>& first =
      verdict.reason == BypassReason::constant ? body_log_->constant_use : body_log_->verdict;
  if (first) return;
  first = verdict;
  first->body = body_log_->body;
  if (verdict.inner_op != nullptr) return;
  first->inner_op = &op;
  first->inner_source = mode_.location().source;
}

void Dispatcher::add_result_to_body_log() {
  BodyLog& log = *body_log_;
  log.effects.add(result_.effects);
  log.written.insert(log.written.end(), result_.written.begin(), result_.written.end());
}

}  // namespace refold::detail
