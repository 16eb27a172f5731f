// The JSON of each kind of trace record, in the shape that tlparse reads.
#include "trace_records.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "refold/logging/trace.h"

namespace refold::detail {
namespace {

using nlohmann::json;

// In ASCII, so that no control character of any width reaches the file.
std::string json_text(const json& value, int indent = -1) {
  return value.dump(indent, ' ', true, json::error_handler_t::replace);
}

json fields_as_json(const MetricFields& fields) {
  json object = json::object();
  for (const auto& [name, value] : fields) {
    object[name] = std::visit([](const auto& held) { return json(held); }, value);
  }
  return object;
}

// tlparse makes a file of this name.
std::string artifact_file_name(std::string_view name) {
  constexpr std::size_t longest = 128;
  std::string safe(name.empty() ? "artifact" : name.substr(0, longest));
  std::ranges::replace_if(
      safe, [](unsigned char c) { return c > 0x7F || (std::isalnum(c) == 0 && c != '-'); }, '_');
  return safe;
}

void write_artifact(std::string_view name, std::string_view contents, ArtifactEncoding encoding) {
  const json metadata{{"name", artifact_file_name(name)},
                      {"encoding", encoding == ArtifactEncoding::json ? "json" : "string"}};
  trace_record("artifact", json_text(metadata), contents);
}

// tlparse refuses a whole record if a field that it knows has another type.
bool tlparse_accepts(std::string_view field, const json& value) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, field) != names.end();
  };
  if (among({"co_name", "co_filename", "fail_type", "fail_reason", "fail_user_frame_filename"})) {
    return value.is_string();
  }
  if (among({"non_compliant_ops", "compliant_custom_ops", "restart_reasons"})) {
    return value.is_array();
  }
  if (among({"co_firstlineno", "fail_user_frame_lineno", "cache_size", "accumulated_cache_size",
             "guard_count", "shape_env_guard_count", "graph_op_count", "graph_node_count",
             "graph_input_count"})) {
    return value.is_number_integer() && value >= 0 && value <= std::numeric_limits<int>::max();
  }
  return value.is_number() || !(field == "start_time" || field.ends_with("_s"));
}

}  // namespace

std::string json_string(std::string_view text) { return json_text(text); }

void trace_lazy_artifact(std::string_view name, const std::function<std::string()>& contents,
                         ArtifactEncoding encoding) {
  trace_safely([&] { write_artifact(name, contents(), encoding); });
}

void trace_guards(std::span<const std::string> guards) {
  trace_safely([&] {
    json list = json::array();
    for (const std::string& guard : guards) list.push_back({{"code", guard}});
    trace_record("dynamo_guards", "{}", json_text(list));
  });
}

void trace_timeline(std::string_view name, TimelineMark mark, const MetricFields& fields) {
  trace_safely([&] {
    const std::chrono::duration<double, std::micro> now =
        std::chrono::system_clock::now().time_since_epoch();
    json arguments = fields_as_json(fields);
    arguments["compile_id"] = to_string(current_compile_id());
    const json event{{"name", name},      {"ph", std::string(1, static_cast<char>(mark))},
                     {"cat", "refold"},   {"ts", now.count()},
                     {"pid", ::getpid()}, {"tid", static_cast<pid_t>(::syscall(SYS_gettid))},
                     {"args", arguments}};
    trace_record("chromium_event", "{}", json_text(event));
  });
}

void trace_compile_start(std::span<const StackFrame> callers, const StackFrame& function) {
  trace_safely([&] {
    std::vector<StackFrame> frames(callers.begin(), callers.end());
    frames.push_back(function);
    std::vector<std::string> files(frames.size());
    std::ranges::transform(frames, files.begin(), &StackFrame::file);
    trace_record_with_files("dynamo_start", files, [&](std::span<const std::size_t> numbers) {
      json stack = json::array();
      for (std::size_t i = 0; i < frames.size(); ++i) {
        stack.push_back(
            {{"filename", numbers[i]}, {"line", frames[i].line}, {"name", frames[i].name}});
      }
      return json_text({{"stack", stack}});
    });
  });
}

void trace_metrics(const MetricsRecord& record) {
  trace_safely([&] {
    // tlparse shows only PyTorch's fields, so the whole record is an artifact too.
    const json all = fields_as_json(record.fields);
    write_artifact(record.is_backward ? "refold_backward_metrics" : "refold_metrics",
                   json_text(all, 2), ArtifactEncoding::json);
    json accepted = json::object();
    for (const auto& field : all.items()) {
      if (tlparse_accepts(field.key(), field.value())) accepted[field.key()] = field.value();
    }
    if (accepted.contains("fail_type")) accepted.emplace("fail_reason", "");
    trace_record(record.is_backward ? "bwd_compilation_metrics" : "compilation_metrics",
                 json_text(accepted));
  });
}

}  // namespace refold::detail
