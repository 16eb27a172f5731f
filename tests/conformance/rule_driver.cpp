// Runs rules for test_rules.py and test_effects.py. Each line of the input is a call in JSON, and
// each line of the output its outcome. `--operators` and `--hidden-effects` list those instead.
#include <deque>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "refold/cache/fake_mode.h"
#include "refold/core/hidden_effects.h"
#include "refold/logging/error.h"

namespace refold {
namespace {

using nlohmann::json;

/// One call, in a mode of its own. A storage is named by a number, the same in both directions.
class DrivenCall {
 public:
  explicit DrivenCall(Context& context) : mode_(context) {}

  json run(const json& call) {
    Settings settings{.grad_enabled = call.at("grad_enabled")};
    if (call.at("autocast")) settings.autocast_cpu = settings.autocast_cuda = DType::bfloat16;
    mode_.set_settings(settings);
    const CallResult& result = mode_.call(get_operator(call.at("op").get<std::string>()),
                                          read(call.at("arguments")).items());
    json outcome = {{"results", json::array()},
                    {"written", json::array()},
                    {"draws", has(result.effects, Effects::random)},
                    {"checks", has(result.effects, Effects::ordered)}};
    for (const Argument& value : result.values) outcome["results"].push_back(write(value));
    for (const StorageId storage : result.written) outcome["written"].push_back(number(storage));
    return outcome;
  }

  /// A value that depends on data is "?".
  json write(const Argument& value) {
    switch (value.kind()) {
      case ArgumentKind::none: return nullptr;
      case ArgumentKind::boolean: return value.boolean();
      case ArgumentKind::integer: return value.integer();
      case ArgumentKind::floating: return {{"float", value.bits()}};
      case ArgumentKind::string: return value.text();
      case ArgumentKind::dtype: return {{"dtype", to_string(value.dtype())}};
      case ArgumentKind::layout: return {{"layout", to_string(value.layout())}};
      case ArgumentKind::memory_format:
        return {{"memory_format", to_string(value.memory_format())}};
      case ArgumentKind::list: return write_all(value.items());
      case ArgumentKind::tensor: break;
      default: return "?";
    }
    const TensorMeta& meta = mode_.meta(value.tensor());
    return {{"dtype", to_string(meta.dtype)},
            {"device", to_string(meta.device)},
            {"sizes", write_all(meta.sizes)},
            {"strides", write_all(meta.strides)},
            {"offset", write(meta.offset)},
            {"requires_grad", meta.requires_grad},
            {"conjugate", meta.conjugate},
            {"negative", meta.negative},
            {"storage", number(value.tensor().storage)}};
  }

 private:
  template <class Items>
  json write_all(const Items& items) {
    json all = json::array();
    for (const Argument item : items) all.push_back(write(item));
    return all;
  }

  size_t number(StorageId storage) {
    return numbers_.try_emplace(storage, numbers_.size()).first->second;
  }

  Argument read(const json& value) {
    if (value.is_null()) return {};
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_number_integer()) return value.get<int64_t>();
    if (value.is_string()) return std::string_view(value.get_ref<const std::string&>());
    if (value.is_array()) {
      std::vector<Argument>& items = lists_.emplace_back();
      for (const json& item : value) items.push_back(read(item));
      return Argument::list(items);
    }
    if (value.contains("sizes")) return read_tensor(value);
    const auto floating = [](const json& bits) {
      return std::bit_cast<double>(bits.get<uint64_t>());
    };
    const std::string& kind = value.begin().key();
    const json& inner = value.front();
    if (kind == "float") return floating(inner);
    if (kind == "complex") {
      const std::array parts = {floating(inner[0]), floating(inner[1])};
      Context& context = mode_.context();
      return context.constant(context.intern(Argument::complex(parts)));
    }
    if (kind == "dtype") return named(parse_dtype, inner);
    if (kind == "device") return named(parse_device, inner);
    if (kind == "layout") return named(parse_layout, inner);
    return named(parse_memory_format, inner);
  }

  template <class T>
  static T named(std::optional<T> (*parse)(std::string_view), const json& name) {
    if (const std::optional<T> value = parse(name.get<std::string>())) return *value;
    throw NoRuleError("refold does not know " + name.dump());
  }

  FakeTensor read_tensor(const json& value) {
    const auto integers = [](const json& items) {
      std::vector<SymInt> all;
      for (const json& item : items) all.emplace_back(item.get<int64_t>());
      return all;
    };
    const std::vector<SymInt> sizes = integers(value.at("sizes"));
    const std::vector<SymInt> strides = integers(value.at("strides"));
    FakeTensor tensor = mode_.tensor({.dtype = named(parse_dtype, value.at("dtype")),
                                      .device = named(parse_device, value.at("device")),
                                      .requires_grad = value.at("requires_grad"),
                                      .conjugate = value.at("conjugate"),
                                      .negative = value.at("negative"),
                                      .sizes = sizes,
                                      .strides = strides,
                                      .offset = value.at("offset").get<int64_t>()});
    tensor.storage = storages_.try_emplace(value.at("storage"), tensor.storage).first->second;
    number(tensor.storage);
    return tensor;
  }

  FakeMode mode_;
  std::deque<std::vector<Argument>> lists_;
  std::map<size_t, StorageId> storages_;
  std::map<StorageId, size_t> numbers_;
};

void run_calls(Context& context) {
  for (std::string line; std::getline(std::cin, line);) {
    json outcome;
    try {
      outcome = DrivenCall(context).run(json::parse(line));
    } catch (const NoRuleError& error) {
      outcome = {{"declined", error.what()}};
    } catch (const Error& error) {
      outcome = {{"refused", error.what()}};
    }
    std::cout << outcome << '\n';
  }
}

void list_operators(Context& context) {
  DrivenCall values(context);
  for (const OpId op : all_operators()) {
    if (!op->has_rule()) continue;
    json parameters = json::array();
    for (const Parameter& parameter : op->schema.parameters) {
      json entry = {{"name", parameter.name}, {"written", parameter.written}};
      if (parameter.has_default) {
        entry["default"] = values.write(op->schema.defaults[parameters.size()]);
      }
      parameters.push_back(entry);
    }
    std::cout << json{{"op", op->name()}, {"parameters", parameters}} << '\n';
  }
}

void list_hidden_effects() {
  for (const detail::HiddenEffect& entry : detail::hidden_effects()) {
    std::cout << json{{"op", entry.op},
                      {"written", entry.written},
                      {"draws", has(entry.effects, Effects::random)},
                      {"checks", has(entry.effects, Effects::ordered)},
                      {"switches", entry.switches}}
              << '\n';
  }
}

}  // namespace
}  // namespace refold

int main(int count, char** arguments) try {
  std::ios::sync_with_stdio(false);
  std::cin.tie(nullptr);
  const std::string_view flag = count > 1 ? arguments[1] : "";
  refold::Context context;
  if (flag == "--operators") {
    refold::list_operators(context);
  } else if (flag == "--hidden-effects") {
    refold::list_hidden_effects();
  } else {
    refold::run_calls(context);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
