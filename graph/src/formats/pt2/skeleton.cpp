// simdjson's first stage finds where each token starts. Counting brackets then skips a value.
#include "formats/pt2/skeleton.h"

#include <set>
#include <span>

namespace refold::pt2 {
namespace {

class Cutter {
 public:
  Cutter(std::string_view text, std::span<const uint32_t> tokens) : text_(text), tokens_(tokens) {}

  std::optional<Skeleton> run() && {
    const auto cut_graph = [&] { return first_members([&](auto key) { return cut(key); }); };
    if (!inside("graph_module", [&] { return inside("graph", cut_graph); })) return std::nullopt;
    skeleton_.rest += text_.substr(copied_);
    return std::move(skeleton_);
  }

 private:
  // Each function that returns `bool` moves past what it reads, or gives up.

  size_t offset() const { return next_ < tokens_.size() ? tokens_[next_] : text_.size(); }
  std::string_view since(size_t start) const { return text_.substr(start, offset() - start); }
  bool is_at(char token) const { return next_ < tokens_.size() && text_[tokens_[next_]] == token; }

  bool take(char token) {
    if (!is_at(token)) return false;
    ++next_;
    return true;
  }

  bool skip_value() {
    static constexpr auto depth_change = [] {
      std::array<int8_t, 256> change{};
      change['['] = change['{'] = 1;
      change[']'] = change['}'] = -1;
      return change;
    }();
    int64_t depth = 0;
    for (size_t at = next_; at < tokens_.size(); ++at) {
      depth += depth_change[static_cast<uint8_t>(text_[tokens_[at]])];
      if (depth > 0) continue;
      next_ = at + 1;
      return depth == 0;
    }
    return false;
  }

  template <class Read>
  bool items(char opening, char closing, const Read& read) {
    if (!take(opening)) return false;
    if (take(closing)) return true;
    while (read()) {
      if (!take(',')) return take(closing);
    }
    return false;
  }

  template <class Read>
  bool members(const Read& read) {
    return items('{', '}', [&] {
      const size_t start = offset();
      if (!take('"')) return false;
      std::string_view key = since(start + 1);
      key = key.substr(0, key.rfind('"'));
      return key.find('\\') == std::string_view::npos && take(':') && read(key);
    });
  }

  // Of two members with one key, the reader sees only the first.
  template <class Read>
  bool first_members(const Read& read) {
    std::set<std::string_view> seen;
    return members(
        [&](std::string_view key) { return seen.insert(key).second ? read(key) : skip_value(); });
  }

  template <class Read>
  bool inside(std::string_view wanted, const Read& read) {
    return first_members([&](auto key) { return key == wanted ? read() : skip_value(); });
  }

  bool cut_nodes() {
    return items('[', ']', [&] {
      const size_t start = offset();
      if (!skip_value()) return false;
      skeleton_.nodes.push_back(since(start));
      return true;
    });
  }

  bool cut_table(std::vector<Skeleton::Record>& table) {
    return members([&](std::string_view name) {
      const size_t start = offset();
      if (!skip_value()) return false;
      table.push_back({name, since(start)});
      return true;
    });
  }

  bool cut(std::string_view key) {
    const size_t kind = std::ranges::find(table_keys, key) - table_keys.begin();
    const bool is_nodes = key == "nodes" && is_at('[');
    if (!is_nodes && (kind == table_keys.size() || !is_at('{'))) return skip_value();
    skeleton_.rest.append(since(copied_)).append(is_nodes ? "[]" : "{}");
    if (!(is_nodes ? cut_nodes() : cut_table(skeleton_.tables[kind]))) return false;
    copied_ = offset();
    return true;
  }

  std::string_view text_;
  std::span<const uint32_t> tokens_;
  size_t next_ = 0;
  // The text before this offset is in the skeleton.
  size_t copied_ = 0;
  Skeleton skeleton_;
};

}  // namespace

std::optional<Skeleton> skeleton_of(std::string_view text) {
  simdjson::dom::parser parser;
  if (parser.allocate(text.size()) != simdjson::SUCCESS) throw std::bad_alloc();
  auto& stages = *parser.implementation;
  prefer_huge_pages(stages.structural_indexes.get(), text.size());
  if (stages.stage1(reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                    simdjson::stage1_mode::regular) != simdjson::SUCCESS) {
    return std::nullopt;
  }
  return Cutter(text, {stages.structural_indexes.get(), stages.n_structural_indexes}).run();
}

}  // namespace refold::pt2
