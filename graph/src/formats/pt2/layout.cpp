// PyTorch wants every member in one folder, and takes each file in its `models/` for a graph.
// People unzip archives and zip them again in many ways, so an export is found by its landmarks,
// at any depth, and is written back in the shape that PyTorch gave it.
#include "formats/pt2/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "formats/pt2/records.h"
#include "formats/reading.h"
#include "refold/logging/channel.h"

namespace refold::pt2 {
namespace {

constexpr std::string_view flat_graph = "serialized_exported_program.json";
constexpr std::string_view models_folder = "models/";
constexpr std::string_view json_extension = ".json";

std::string_view file_of(std::string_view member) { return member.substr(member.rfind('/') + 1); }
std::string_view folder_of(std::string_view member) {
  return member.substr(0, member.rfind('/') + 1);
}

// What file managers leave in folders, and refold's own files while they are being written.
bool has_name_of_litter(std::string_view member) {
  const std::string_view file = file_of(member);
  return file.starts_with("._") || file == ".DS_Store" || file == "Thumbs.db" ||
         file == "desktop.ini" || (file.starts_with(".refold-") && file.ends_with(".tmp")) ||
         member.starts_with("__MACOSX/") || member.find("/__MACOSX/") != std::string_view::npos;
}

// Empty unless `path`, which starts at the root, is that of a graph.
std::string_view model_name(std::string_view path) {
  if (!path.starts_with(models_folder) || !path.ends_with(json_extension)) return {};
  return path.substr(models_folder.size(),
                     path.size() - models_folder.size() - json_extension.size());
}

// A landmark below another export's root is one of that export's extra files.
std::vector<std::string_view> find_roots(const std::vector<std::string>& members) {
  std::set<std::string_view> marked;
  std::set<std::string_view> above_graphs;
  for (const std::string_view member : members) {
    if (has_name_of_litter(member)) continue;
    std::string_view folder = folder_of(member);
    if (file_of(member) == "archive_format" || file_of(member) == flat_graph) marked.insert(folder);
    if (member.ends_with(json_extension) &&
        (folder == models_folder || folder.ends_with("/models/"))) {
      folder.remove_suffix(models_folder.size());
      above_graphs.insert(folder);
    }
  }
  std::vector<std::string_view> roots;
  for (const std::string_view root : marked.empty() ? above_graphs : marked) {
    if (roots.empty() || !root.starts_with(roots.back())) roots.push_back(root);
  }
  return roots;
}

std::vector<ModelPlace> find_models(const std::vector<std::string>& members) {
  const std::vector<std::string_view> roots = find_roots(members);
  std::vector<ModelPlace> models;
  for (size_t at = 0; at < members.size(); ++at) {
    const std::string_view member = members[at];
    const auto after = std::ranges::upper_bound(roots, member);
    if (after == roots.begin() || !member.starts_with(after[-1]) || has_name_of_litter(member))
      continue;
    const std::string_view path = member.substr(after[-1].size());
    const std::string_view name = path == flat_graph ? "model" : model_name(path);
    if (!name.empty())
      models.push_back({std::string(after[-1]), std::string(name), at, path == flat_graph});
  }
  return models;
}

[[noreturn]] void refuse_archive(const std::vector<std::string>& members) {
  const auto holds = [&](std::string_view part) {
    return std::ranges::any_of(
        members, [&](const std::string& name) { return name.find(part) != std::string::npos; });
  };
  if (holds("aotinductor/"))
    detail::refuse_foreign("an archive with only compiled code from AOTInductor");
  if (holds("constants.pkl") && holds("code/")) detail::refuse_foreign("a TorchScript archive");
  if (holds("data.pkl")) detail::refuse_foreign("a checkpoint from torch.save");
  for (const std::string& member : members) {
    if (member.ends_with(".pt2") && !has_name_of_litter(member)) {
      throw FormatError(fmt::format("this only contains the archive {}; give refold that file",
                                    detail::shown(member)));
    }
  }
  detail::refuse_foreign("an archive or folder without a graph");
}

// The bytes that a tensor's elements reach to in its storage.
int64_t bytes_reached(JsonObject tensor) {
  const auto number = [](Json size) { return Size(as<int64_t>(chosen(size, "").value, "a size")); };
  const auto strides = field<JsonArray>(tensor, "strides");
  Size elements = number(field<Json>(tensor, "storage_offset")) + 1;
  auto stride = strides.begin();
  for (const Json size : field<JsonArray>(tensor, "sizes")) {
    if (number(size).is(0) || stride == strides.end()) return 0;
    elements = elements + (number(size) - 1) * number(*stride);
    ++stride;
  }
  return (elements * element_bytes(read_dtype(field<Json>(tensor, "dtype")))).integer();
}

/// The members of one export, by their paths from its root.
class ExportMembers {
 public:
  explicit ExportMembers(const detail::ProgramSource& source)
      : archive_(*source.archive),
        model_(source.model),
        pickled_arguments_(source.pickled_arguments) {
    const std::vector<std::string>& members = archive_.members();
    for (size_t member = 0; member < members.size(); ++member) {
      if (is_litter(member)) continue;
      if (!members[member].starts_with(model_.root) || is_neighbour(member)) {
        left_out_.push_back(member);
      } else if (!by_path_.emplace(path_of(member), member).second) {
        throw FormatError(fmt::format("it holds {} twice", detail::shown(members[member])));
      }
    }
  }

  std::vector<NewMember> loadable(std::string_view graph, bool replaces_source) && {
    if (model_.is_flat) {
      require_flat_layout();
    } else {
      require("archive_format");
      require("archive_version");
      keep_whole_models();
    }
    const std::string root = new_root();
    std::vector<NewMember> kept;
    kept.reserve(by_path_.size() + 1);
    for (const auto& [path, member] : by_path_) {
      kept.push_back({root + std::string(path), member,
                      member == model_.graph_member ? std::optional(graph) : std::nullopt});
    }
    std::ranges::sort(kept, {}, &NewMember::member);
    // `zip -r x.pt2 *` skips the hidden folder. Every PyTorch with this layout writes version 6.
    if (!model_.is_flat && !has(".data/version") && !has("version"))
      kept.push_back({root + ".data/version", 0, "6\n"});
    report_left_out(replaces_source);
    return kept;
  }

 private:
  std::string_view path_of(size_t member) const {
    return std::string_view(archive_.members()[member]).substr(model_.root.size());
  }

  // An export may have been unzipped among other files, which must not travel with it.
  bool is_neighbour(size_t member) const {
    constexpr std::array<std::string_view, 10> own{
        ".data/", "archive_format", "archive_version", "byteorder",   "data/",
        "extra/", "extra_files/",   "models/",         "serialized_", "version"};
    const std::string_view path = path_of(member);
    return archive_.is_folder() && std::ranges::none_of(own, [&](std::string_view name) {
             const bool is_prefix = name.ends_with('/') || name.ends_with('_');
             return is_prefix ? path.starts_with(name) : path == name;
           });
  }

  // A user's extra file may have any name, but is text.
  bool is_litter(size_t member) const {
    const std::string& name = archive_.members()[member];
    if (!has_name_of_litter(name)) return false;
    if (!name.starts_with(model_.root + (model_.is_flat ? "extra_files/" : "extra/"))) return true;
    const PaddedText text = archive_.read(member);
    return text.view().starts_with('\0') || !simdjson::validate_utf8(text.view());
  }

  std::string new_root() const {
    if (model_.is_flat) return "";
    const std::string_view root = model_.root;
    const std::string_view name = file_of(root.substr(0, root.size() - 1));
    return name.empty() || name == "." || name == ".." ? "archive/" : std::string(name) + '/';
  }

  bool has(std::string_view path) const { return by_path_.contains(path); }

  size_t require(const std::string& path) const {
    if (has(path)) return by_path_.at(path);
    throw FormatError(fmt::format("the member {} is missing", detail::shown(model_.root + path)));
  }

  void require_flat_layout() const {
    require("version");
    require("serialized_example_inputs.pt");
    for (const std::string stem : {"serialized_state_dict", "serialized_constants"}) {
      if (!has(stem + ".json")) require(stem + ".pt");
    }
  }

  void keep_whole_models() {
    for (auto entry = by_path_.lower_bound(models_folder);
         entry != by_path_.end() && entry->first.starts_with(models_folder);) {
      const std::string_view name = model_name(entry->first);
      const std::string inputs = fmt::format("data/sample_inputs/{}.pt", name);
      if (entry->second != model_.graph_member && (name.empty() || !has(inputs))) {
        left_out_.push_back(entry->second);
        entry = by_path_.erase(entry);
        continue;
      }
      require(inputs);
      require_payloads(name, "weights");
      require_payloads(name, "constants");
      ++entry;
    }
  }

  // PyTorch 2.8 has one pickle for each kind. Later ones have a list, and a member for each
  // storage.
  void require_payloads(std::string_view model, std::string_view kind) const {
    if (has(fmt::format("data/{}/{}.pt", kind, model))) return;
    const size_t list = require(fmt::format("data/{0}/{1}_{0}_config.json", kind, model));
    const PaddedText text = archive_.read(list);
    simdjson::dom::parser parser;
    JsonObject payloads;
    if (parser.parse(text.view().data(), text.view().size(), false)["config"].get(payloads) !=
        simdjson::SUCCESS) {
      throw FormatError(
          fmt::format("the member {} is malformed", detail::shown(archive_.members()[list])));
    }
    if (kind == "constants" && model == model_.name) warn_of_unsaved_argument(payloads);
    for (const auto [name, value] : payloads) {
      const auto payload = as<JsonObject>(value, name);
      const size_t member =
          require(fmt::format("data/{}/{}", kind, field<std::string_view>(payload, "path_name")));
      // A fake tensor is saved as an empty member.
      const uint64_t size = archive_.size(member);
      if (size == 0 || field_or(payload, "use_pickle", false)) continue;
      const int64_t needed = bytes_reached(field<JsonObject>(payload, "tensor_meta"));
      if (std::cmp_less(size, needed)) {
        throw FormatError(fmt::format("the member {} has {} bytes, but {} needs {}",
                                      detail::shown(archive_.members()[member]), size,
                                      detail::shown(name), needed));
      }
    }
  }

  // PyTorch 2.14 writes such an archive, so nothing has been lost on the way to refold.
  void warn_of_unsaved_argument(JsonObject constants) const {
    for (const std::string_view name : pickled_arguments_) {
      if (find_field(constants, name)) continue;
      return warn(fmt::format(
          "PyTorch did not save the argument {}, which may be a member of an enum, so it can load "
          "neither the input nor the output; pass a number or a string instead",
          detail::shown(name)));
    }
  }

  void report_left_out(bool replaces_source) const {
    if (left_out_.empty()) return;
    const std::string files =
        detail::shown(archive_.members()[left_out_.front()]) +
        (left_out_.size() > 1 ? fmt::format(" and {} more", left_out_.size() - 1) : "");
    if (replaces_source) {
      throw UsageError(fmt::format(
          "cannot replace the archive: that would lose {} in it, which PyTorch does not "
          "load; choose another name",
          files));
    }
    warn(fmt::format("left out {}, which PyTorch does not load as part of an export", files));
  }

  const Archive& archive_;
  const ModelPlace& model_;
  std::span<const std::string> pickled_arguments_;
  std::map<std::string_view, size_t> by_path_;
  std::vector<size_t> left_out_;
};

}  // namespace

ModelPlace find_model(const Archive& archive, std::string_view wanted) {
  std::vector<ModelPlace> models = find_models(archive.members());
  if (models.empty()) refuse_archive(archive.members());
  std::string names;
  for (const ModelPlace& model : models)
    names += (names.empty() ? "" : ", ") + detail::shown(model.name);
  std::erase_if(models,
                [&](const ModelPlace& model) { return !wanted.empty() && model.name != wanted; });
  if (models.size() == 1) return models[0];
  if (models.empty()) {
    throw UsageError(
        fmt::format("there is no model {}; it holds {}", detail::shown(wanted), names));
  }
  if (models[0].name != models[1].name)
    throw UsageError(fmt::format("it holds several models; choose one of {} with --model", names));
  throw UsageError(fmt::format("it holds both {} and {}; give refold one export at a time",
                               detail::shown(archive.members()[models[0].graph_member]),
                               detail::shown(archive.members()[models[1].graph_member])));
}

std::vector<NewMember> loadable_members(const detail::ProgramSource& source, std::string_view graph,
                                        bool replaces_source) {
  return ExportMembers(source).loadable(graph, replaces_source);
}

}  // namespace refold::pt2
