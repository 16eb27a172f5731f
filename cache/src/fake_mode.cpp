// Making tensors, and the parts of `FakeMode` that only forward to its dispatcher.
#include "refold/cache/fake_mode.h"

#include <fmt/format.h>

#include <atomic>

#include "dispatch/dense_layout.h"
#include "dispatch/dispatcher.h"

namespace refold {
namespace {

constexpr Location nowhere;

uint64_t next_subgraph_id() {
  static constinit std::atomic<uint64_t> last{0};
  return ++last;
}

}  // namespace

Subgraph::Subgraph() : id_(next_subgraph_id()) {}

void CallResult::throw_not_a_tensor(size_t index) {
  throw UsageError(fmt::format("result {} of the call is not a tensor", index));
}

FakeMode::FakeMode(Context& context)
    : shapes_(context),
      location_(&nowhere),
      dispatcher_(std::make_unique<detail::Dispatcher>(*this)),
      lifetime_(std::make_shared<char>()) {}

FakeMode::~FakeMode() = default;

FakeTensor FakeMode::tensor(const TensorMeta& meta) { return tensor(context().intern(meta)); }

FakeTensor FakeMode::tensor(MetaId meta) { return {meta, dispatcher_->new_storage()}; }

FakeTensor FakeMode::tensor(std::span<const SymInt> sizes, DType dtype, bool requires_grad) {
  const std::vector<SymInt> strides =
      detail::dense_strides(sizes, detail::row_major_order(sizes.size()), shapes_);
  return tensor({.dtype = dtype,
                 .device = settings().default_device,
                 .requires_grad = requires_grad,
                 .inference = settings().inference_mode,
                 .sizes = sizes,
                 .strides = strides});
}

FakeTensor FakeMode::constant(std::span<const SymInt> sizes, DType dtype,
                              std::span<const Argument> contents) {
  const FakeTensor plain = tensor(sizes, dtype);
  Size elements = 1;
  for (const SymInt size : sizes) elements *= shapes_.size(size);
  if (!elements.is(static_cast<int64_t>(contents.size()))) {
    throw ShapeError(fmt::format("a constant {} cannot hold {} values", to_string(plain, shapes_),
                                 contents.size()));
  }
  if (!settings().evaluate_constants) return plain;
  return dispatcher_->constants().assign(plain, contents, shapes_);
}

const CallResult& FakeMode::call(std::string_view op, std::initializer_list<Argument> positional,
                                 std::initializer_list<Keyword> keywords) {
  const OpId found = get_operator(op);
  if (keywords.size() == 0) return call(found, positional);
  return call(found, bind_arguments(*found, {positional.begin(), positional.size()},
                                    {keywords.begin(), keywords.size()}));
}

const CallResult& FakeMode::assume(OpId op, std::span<const Argument> arguments,
                                   std::span<const Argument> recorded, BypassReason reason) {
  return dispatcher_->assume(op, arguments, recorded, reason);
}

const CallResult& FakeMode::note_observed(OpId op, const CallResult& seen) {
  return dispatcher_->note_observed(*op, seen);
}

const Settings& FakeMode::settings() const { return dispatcher_->settings(); }

SettingsId FakeMode::settings_id() const { return dispatcher_->settings_id(); }

void FakeMode::set_settings(SettingsId settings) { dispatcher_->set_settings(settings); }

LocationScope::LocationScope(FakeMode& mode, const Location& location)
    : mode_(mode), outer_(mode.location_), own_(*outer_) {
  text_.reserve(location.source.size() + location.module.size() + location.stack.size());
  for (const auto field : {&Location::source, &Location::module, &Location::stack}) {
    if ((location.*field).empty()) continue;
    const size_t start = text_.size();
    own_.*field = std::string_view(text_.append(location.*field)).substr(start);
  }
  mode.location_ = &own_;
}

}  // namespace refold
